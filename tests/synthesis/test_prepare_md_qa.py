import json

import prepare_md_qa


def test_each_chunk_is_asked_about_once_and_its_rows_name_the_file(server, tmp_path):
    (tmp_path / "tea.md").write_bytes(
        "绿茶不经过发酵，所以保留了较多的天然物质。红茶则是完全发酵的茶，汤色红亮而明净。".encode("gbk")
    )
    settings = {"base_url": server.url, "model": "writer", "chunk_size": 24, "min_len": 5, "concurrency": 1}
    options = prepare_md_qa.Options(
        data_path=[str(tmp_path)], output_path=tmp_path / "qa.jsonl", num_questions=1, **settings
    )
    server.script = [{"content": '{"pairs": []}'}]
    prepare_md_qa.main(options)
    (tmp_path / "a-river.txt").write_text("The Nile flows north.")
    prepare_md_qa.main(options)

    passages = [body["messages"][0]["content"].split("passage>")[1].strip("</\n") for body, _ in server.seen]
    assert [passage[:2] for passage in passages] == ["绿茶", "红茶", "Th"] and passages[0].endswith("物质。")
    rows = map(json.loads, options.output_path.read_text(encoding="utf-8").splitlines())
    assert [(row["source"], row["generated_by"]) for row in rows] == [("tea.md", "writer"), ("a-river.txt", "writer")]
