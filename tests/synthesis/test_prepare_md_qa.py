import json

import pytest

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


# What 44eb30b had noted for the files below when it was interrupted. It joined the lines of a paragraph.
OLD_REQUESTS = {"e4406bdf2ddb3ce8": "a", "9787566e58e98898": "a", "ef93c5a3ce00bad3": "b", "ace629d03499233b": "b"}
OLD_REQUESTS |= {"f713f1eb8a38c30e": "c"}


@pytest.mark.parametrize(
    ("failed", "empty", "asked"),
    [("", "", "ccdd"), ("9787566e58e98898", "", "aaccdd"), ("", "9787566e58e98898", "ccdd")],
)
def test_files_that_an_older_version_finished_are_not_paid_for_again(server, tmp_path, failed, empty, asked):
    for name in "abcd":
        lines = (f"Pump {name * 5} number {n} is oiled at the start of\nevery working week.\n\n" for n in range(2))
        (tmp_path / f"{name}.txt").write_text("".join(lines))
    output = tmp_path / "qa.jsonl"
    with output.open("w") as rows, (tmp_path / ".qa.jsonl.done").open("w") as notes:
        for key, name in OLD_REQUESTS.items():
            if key != failed:
                print(json.dumps({"request": key}), file=notes)
            if key not in (failed, empty):
                chat = [{"role": "user", "content": f"{key}?"}, {"role": "assistant", "content": "Yes."}]
                row = {"generated_by": "writer", "messages": chat, "source": f"{name}.txt", "request": key}
                print(json.dumps(row), file=rows)
    before = output.read_bytes()
    settings = {"base_url": server.url, "model": "writer", "chunk_size": 80, "num_questions": 1, "concurrency": 1}
    options = prepare_md_qa.Options(data_path=[str(tmp_path)], output_path=output, **settings)

    def files_asked():
        prepare_md_qa.main(options)
        return "".join(body["messages"][0]["content"].split("Pump ")[1][0] for body, _ in server.seen)

    assert files_asked() == asked and output.read_bytes().startswith(before)
    (tmp_path / "d.txt").write_text("Pump ddddd is no longer oiled.")  # this version's work is known by its prompts
    assert files_asked() == asked + "d"
