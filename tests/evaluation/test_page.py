"""The report, as Chromium shows it."""

import json
import math
import re

import pytest

import eval_model
from tests.support import MOE, random_model, save_model, train, write_rows
from xihe.base.errors import UserError
from xihe.data.tokenizer import Tokenizer
from xihe.evaluation.curves import loss_plot
from xihe.evaluation.page import write_report
from xihe.store.runs import read_metrics

expect = pytest.importorskip("playwright.sync_api").expect

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 640}
HTML = '</div></td><img src="x" onerror="document.title=1"><script>document.title=2</script> &amp; {{ 7 * 7 }} 汉字'


@pytest.fixture
def show(browser):
    with browser.new_context() as context:

        def open_page(path, viewport=DESKTOP):
            page = context.new_page()
            page.set_viewport_size(viewport)
            page.goto(path.as_uri())
            return page

        yield open_page


@pytest.fixture
def large_report(tuned, tmp_path, evaluate, monkeypatch):
    """3,000 prompts. The models answer one, which is copied: Base then fails 1,500 and Instruct the last alone."""

    def write_with_copies(path, comparison):
        for column, fails in zip(comparison.columns, (lambda n: n % 2 == 0, lambda n: n == 2999), strict=True):
            scores = column.scores[0]
            one = scores["answers"][0]
            copies = [one | {"prompt": f"Question {n}", "failures": ["empty"] * fails(n)} for n in range(3000)]
            scores |= {"answers": copies, "failure_rate": sum(map(fails, range(3000))) / 3000}
        write_report(path, comparison)

    monkeypatch.setattr(eval_model, "write_report", write_with_copies)
    prompts, report = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Say hello."}]), tmp_path / "report.html"
    evaluate(tuned.save_dir, "--compare=Base,Instruct", "--prompts", prompts, "--max_new_tokens=8", "--report", report)
    return report


def write_losses(run_dir, losses):
    rows = [json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in enumerate(losses, 1)]
    (run_dir / "metrics.jsonl").write_text("".join(rows))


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
        .first.locator(".training circle")
        .evaluate_all("dots => dots.map(dot => dot.getBoundingClientRect().y)")
    )
    assert sorted(range(4), key=heights.__getitem__) == sorted(range(4), key=losses.__getitem__, reverse=True)
    assert page.locator("#runs .validation circle").count() == 2 * 2
    assert not re.search(r"--\w|\w_\w", page.inner_text("body"))  # no flag names
    assert page.evaluate("document.documentElement.scrollWidth") <= 390  # a phone scrolls the tables, not the page
    page.close()


def test_it_replaces_a_report_and_nothing_else(tmp_path, documents, evaluate):
    save_model(random_model(vocab_size=6400), tmp_path)
    report, mine = tmp_path / "report.html", tmp_path / "index.html"
    for length in (20, 21):
        evaluate(tmp_path, documents, "--report", report, "--max_seq_len", length)
        assert f"context of {length} tokens" in report.read_text(encoding="utf-8")
    mine.write_text("<!doctype html>\nMy page")
    for path in (mine, tmp_path):
        with pytest.raises(UserError, match="is not a Xihe report"):
            evaluate(tmp_path, documents, "--report", path)
    assert mine.read_text() == "<!doctype html>\nMy page"


def test_one_failure_in_312_is_counted_and_linked(tuned, tmp_path, evaluate, show):
    rows = [{"question": "1+1=?", "answer": "3" if n == 200 else "2"} for n in range(312)]
    prompts, report = write_rows(tmp_path / "sums.jsonl", rows), tmp_path / "report.html"
    table = evaluate(tuned.save_dir, "--prompts", prompts, "--report", report, "--no-json")
    assert re.search(r"failed answers +1 of 312\n", table) and re.search(r"finished answers +312 of 312\n", table)
    page = show(report)
    assert page.evaluate("document.documentElement.scrollHeight") < 5 * DESKTOP["height"]
    page.get_by_role("link", name="1 of 312").click()
    expect(page.locator(":target .failure")).to_be_in_viewport()
    assert page.locator(":target").locator(".reference, .answer, .failure").all_inner_texts() == ["3", "2", "wrong"]
    assert page.locator(":target small").last.inner_text() == "1 token · wrong"
    assert page.locator(".answer").count() == 312


def test_3000_answers_are_folded_and_every_failure_is_a_click_away(large_report, show):
    page = show(large_report)
    assert page.evaluate("document.documentElement.scrollHeight") < 6 * DESKTOP["height"]
    assert (page.locator(".prompt").count(), page.locator(".prompt:visible").count()) == (3000, 20)
    summaries = page.locator("summary").all_inner_texts()
    assert summaries[14:16] == ["Prompts 1,421 to 1,520 81 with a failure", "Prompts 1,521 to 1,620 no failures"]
    for link, prompt in (("1 of 3,000", "Question 2999"), ("1,500 of 3,000", "Question 0")):
        page.locator("#scores").get_by_role("link", name=link, exact=True).click()
        expect(page.locator(":target .prompt")).to_have_text(prompt)
    page.locator("#row-0-20 a").click()  # "next failure", which is the first in a fold
    expect(page.locator(":target .prompt")).to_have_text("Question 38")
    expect(page.locator(":target .prompt")).to_be_in_viewport()

    page.locator("#row-0-80").scroll_into_view_if_needed()
    names = page.locator("details[open] thead th")
    assert names.all_inner_texts() == ["Base", "Instruct"]
    assert names.first.bounding_box()["y"] == 0


def test_names_of_rows_and_models_stay_in_view_on_a_phone(documents, chats, tmp_path, evaluate, show):
    names, report = [f"Model{number}-Base" for number in range(4)], tmp_path / "report.html"
    for number in range(4):
        train(tmp_path, documents, max_steps=1, model_name=f"Model{number}")
    flags = ["--compare", ",".join(names), "--prompts", chats, "--max_new_tokens=2", "--report", report]
    evaluate(tmp_path, documents, chats, "--max_seq_len=96", *flags)
    page = show(report, PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.locator(".frame").evaluate("frame => { frame.scrollIntoView(); frame.scrollTo(9999, 9999) }")
    assert page.locator(".frame").evaluate("frame => frame.scrollLeft > 100 && frame.scrollTop > 0")
    last_line = page.locator("#scores tr").last.locator("td")
    for part in (last_line.first, last_line.last, page.locator("#scores thead th").last):
        expect(part).to_be_in_viewport(ratio=0.9)
    expect(page.locator("#scores tbody th div").last).to_be_in_viewport(ratio=0.9)  # the file's name
    assert page.locator("#row-2-1").locator(".model:visible").all_inner_texts() == names


def test_a_share_is_never_rounded_to_none_or_all(tuned, tmp_path, evaluate, monkeypatch):
    nearly = {"exact_match": 2999 / 3000, "exact_match_interval": (0.9981, 0.99994), "f1": 1 / 3000}
    monkeypatch.setattr("xihe.evaluation.grading.Grader.summarize", lambda *_: nearly)
    prompts = write_rows(tmp_path / "sums.jsonl", [{"question": "1+1=?", "answer": "2"}])
    table = evaluate(tuned.save_dir, "--prompts", prompts, "--no-json")
    assert re.search(r"exact match +99.97%\n +95% interval +99.8-99.99%\n +f1 +0.03%\n", table)
    assert "1 prompt," in table


def test_a_curve_shows_its_last_and_best_values_on_a_scale_that_fits(tmp_path, documents, evaluate, show):
    base, report = train(tmp_path, documents, max_steps=1), tmp_path / "report.html"
    write_losses(base.run_dir, [8.8, *[0.5] * 1000, 0.04, *[0.3] * 1000, 0.1])
    evaluate(tmp_path, documents, "--report", report)
    page = show(report)
    assert page.locator(".losses td").all_inner_texts() == ["training", "0.1000", "0.04000", "1,002"]
    assert page.locator(".tick").all_text_contents() == ["0.1", "1"]
    assert "log scale" in page.inner_text("#runs figcaption")
    tick = page.locator("#runs line").first.bounding_box()
    end = page.locator("polyline").evaluate(
        "line => [...line.points].at(-1).matrixTransform(line.getScreenCTM()).y",
    )
    assert end == pytest.approx(tick["y"] + tick["height"] / 2, abs=1)  # the last loss lies on the line for 0.1


@pytest.mark.parametrize(
    "losses",
    [[8.8, 0.02], [9, 4.5], [1.9, 0.19], [0.6931, 0.6929], [0.7, 1e-9], [3, 0], [0.2, -0.1], [2.5], [4, math.nan, 3]],
)
def test_the_loss_axis_spans_the_losses_and_no_more(tmp_path, losses):
    write_losses(tmp_path, losses)
    plot, finite = loss_plot(tmp_path), list(filter(math.isfinite, losses))
    assert min(len(finite), 2) <= len(plot.ticks) <= 6
    assert all(min(finite) <= float(label) <= max(finite) and 0 <= y <= 100 for label, y in plot.ticks)
    assert [y for _, y in plot.curves[0].points] == ([0, 100] if len(finite) > 1 else [50])
