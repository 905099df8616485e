"""The report, as Chromium shows it."""

import pytest

from tests.support import MOE, random_model, save_model, train, write_rows
from xihe.base.errors import UserError
from xihe.data.tokenizer import Tokenizer
from xihe.store.runs import read_metrics

HTML = '</div></td><img src="x" onerror="document.title=1"><script>document.title=2</script> &amp; {{ 7 * 7 }} 汉字'


def test_it_shows_everything_as_text_and_needs_nothing_else(tmp_path, documents, evaluate, browser, monkeypatch):
    base = train(tmp_path, documents, max_steps=4, val_ratio=0.1, eval_interval=2, **MOE)
    data = write_rows(tmp_path / "<i>held out.jsonl", [{"text": "河水向东流"}])
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": HTML}, {"prompt": "Two\nlines"}])
    monkeypatch.setattr(Tokenizer, "decode", lambda *_: HTML)
    report = tmp_path / "new" / "report.html"
    flags = ["--compare", "Base,Base-best", "--max_seq_len", 200, "--max_new_tokens", 2, "--report", report]
    results = evaluate(tmp_path, data, documents, prompts, *flags)["results"]
    assert tmp_path.parent.name not in report.read_text(encoding="utf-8")

    page, requests, complaints = browser.new_page(viewport={"width": 390, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(report.as_uri())

    def texts(selector):
        return page.locator(selector).all_inner_texts()

    assert (requests, complaints, page.title()) == ([report.as_uri()], [], "Tiny evaluation")
    assert page.locator("script, img, i").count() == 0
    assert (texts(".prompt"), texts(".answer")) == ([HTML, "Two\nlines"], [HTML] * 4)
    assert texts(".failure") == ["did not stop"] * 4
    assert texts("#scores thead th") == ["", "Base", "Base-best"]
    assert texts("#scores tbody th")[0].startswith("<i>held out.jsonl")
    assert texts("#scores td")[:3] == ["loss", f"{results[0]['loss']:.4f}", f"{results[3]['loss']:.4f}"]
    assert texts(".warn") == ["22 of 24"] * 2
    assert len(texts("#experts td")) == 2 * 2 * 4

    losses = [row["loss"] for row in read_metrics(base.run_dir)]
    heights = (
        page.locator("#runs figure")
        .first.locator(".loss circle")
        .evaluate_all("dots => dots.map(dot => dot.getBoundingClientRect().y)")
    )
    assert sorted(range(4), key=heights.__getitem__) == sorted(range(4), key=losses.__getitem__, reverse=True)
    assert page.locator("#runs .val_loss circle").count() == 2 * 2
    assert page.evaluate("document.documentElement.scrollWidth") <= 390  # a phone scrolls the tables, not the page
    page.close()


def test_it_replaces_a_report_and_nothing_else(tmp_path, documents, evaluate):
    save_model(random_model(vocab_size=6400), tmp_path)
    report, mine = tmp_path / "report.html", tmp_path / "index.html"
    for length in (20, 21):
        evaluate(tmp_path, documents, "--report", report, "--max_seq_len", length)
        assert f"max_seq_len {length}" in report.read_text(encoding="utf-8")
    mine.write_text("<!doctype html>\nMy page")
    for path in (mine, tmp_path):
        with pytest.raises(UserError, match="is not a Xihe report"):
            evaluate(tmp_path, documents, "--report", path)
    assert mine.read_text() == "<!doctype html>\nMy page"
