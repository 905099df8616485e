"""That the benchmark counts rightly and gives both sides the same job. No speed is asserted."""

import json
import sys
from dataclasses import replace

import pytest
import trl

import dpo
import full_sft
import pretrain
from benchmarks import shapes, speed, time_to_loss
from benchmarks.figures import OURS, Figure
from benchmarks.peers import chats as trainer_sft
from benchmarks.peers import dpo as trl_dpo
from benchmarks.peers import full_sft as trl_sft
from benchmarks.peers.models import new_model
from benchmarks.peers.trainer import arguments
from benchmarks.pretrained import SYSTEM, write_chats
from benchmarks.setting import Setting
from benchmarks.turns import in_turns
from tests.support import MOE, TINY, random_model, write_rows
from xihe.base.errors import UserError
from xihe.base.flags import parse
from xihe.model import XiheConfig

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")


def test_a_command_is_stopped_and_its_clock_stands_while_another_runs(tmp_path):
    program = "import sys, time\nfor n in (1, 2, 3):\n time.sleep(float(sys.argv[1]))\n"
    program += f" open({str(tmp_path / 'order')!r}, 'a').write(sys.argv[2]); print('step', 2 * n, flush=True)"
    runners = in_turns({"quick": ["-c", program, 0.1, "q"], "slow": ["-c", program, 0.3, "s"]})
    assert (tmp_path / "order").read_text() == "qsqsqs"
    assert [step for _, step in runners["slow"].steps()] == [2, 4, 6]
    assert runners["quick"].clock < runners["slow"].clock and len(runners["slow"].step_seconds(1)) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_the_commands_own():
    program = "import sys, time; b'x' * int(sys.argv[1]); print('step 1', flush=True); time.sleep(0.2)"
    small, large = in_turns({"small": ["-c", program, 0], "large": ["-c", program, 10**8]}).values()
    assert 0 < small.peak_bytes < 5e7 and large.peak_bytes - small.peak_bytes == pytest.approx(1e8, rel=0.1)


def test_a_failing_side_is_reported_with_its_words():
    with pytest.raises(UserError, match="no such luck"):
        in_turns(
            {
                "waits": ["-c", "print('step 1', flush=True); import time; time.sleep(600)"],
                "fails": ["-c", "exit('no such luck')"],
            }
        )


def test_a_gain_is_above_one_when_xihe_is_better_in_a_time_or_a_rate():
    samples = {OURS: [1.0, 2.0, 90.0], "peer": [6.0]}
    assert (Figure("", "s", samples).gain("peer"), Figure("", "tokens/s", samples).gain("peer")) == (3, 1 / 3)
    assert "| 2.00 s | 1.50 to 46.0 | 3 |" in Figure("", "s", samples).as_rows()


@pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
def test_the_peer_has_our_matrices(kind):
    ours = random_model(**kind)
    theirs = new_model(ours.config, 64)
    assert len({sum(w.numel() for w in model.parameters() if w.ndim > 1) for model in (ours, theirs)}) == 1


def test_trl_starts_from_our_loss_on_the_same_chats_and_pairs(tmp_path, chats, capsys, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")  # so that it is put back
    shapes.store_random_model(XiheConfig(**TINY), tmp_path)
    pairs = write_rows(tmp_path / "p.jsonl", [{"prompt": "1?", "chosen": "好" * n, "rejected": "no"} for n in (1, 5)])
    common = {"save_dir": tmp_path, "init_from": "Instruct", "save_as": "Tuned", "device": "cpu", "log_interval": 1}
    losses = []
    for module, data in ((full_sft, chats), (trl_sft, chats), (trainer_sft, chats), (dpo, pairs), (trl_dpo, pairs)):
        module.main(module.Options(data_path=[data], **common))
        (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("step 1/1")]
        losses.append(float(line.split("loss ")[1].split()[0]))
    assert losses == pytest.approx([losses[0]] * 3 + [0.6931, 0.6931], abs=2e-3)


@pytest.mark.parametrize("config", [trl.SFTConfig, trl.DPOConfig])
def test_trl_does_not_recompute_its_activations(tmp_path, monkeypatch, config):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")
    args = arguments(config, full_sft.Options(data_path=["x"], save_dir=tmp_path, device="cpu", learning_rate=1e-3))
    assert not args.activation_checkpointing and not args.gradient_checkpointing


def test_the_tuned_chats_are_the_tables_with_or_without_a_system_turn(tmp_path):
    table = tmp_path / "intents.csv"
    table.write_text("text,category\n" + "".join(f"question {n},intent {n}\n" for n in range(70)))
    setting = Setting(table=table, question_fields="text", answer_field="category", updates=2)
    plain, opened = (
        [json.loads(line)["messages"] for line in write_chats(setting, system, tmp_path).read_text().splitlines()]
        for system in (False, True)
    )
    assert len({question["content"] for question, _ in plain}) == 64
    assert opened == [[{"role": "system", "content": SYSTEM}, *chat] for chat in plain]
    with pytest.raises(UserError, match="has 70 chats"):
        write_chats(replace(setting, updates=3), False, tmp_path)


def test_the_memory_of_a_run_is_set_beside_its_forecast(tmp_path, documents, monkeypatch, capsys):
    monkeypatch.setitem(shapes.SHAPES, "4.6M", shapes.SHAPES["tiny"])
    speed.main(Setting(only="memory", text=[documents], long_steps=6, json=True, output_path=tmp_path))
    sides = json.loads(capsys.readouterr().out)["results"][0]["sides"]
    assert sides[OURS]["median"] == pytest.approx(sides["--dry_run"]["median"], rel=0.25)


@pytest.mark.parametrize(
    ("needed", "made", "shortest"),
    [(300, [512, 410, 328, 263], 328), (650, [512, 640, 800], 800), (1001, [512, 640, 800, 1000], None)],
)
def test_the_shortest_run_that_reaches_the_loss_counts(monkeypatch, needed, made, shortest):
    def train(_, command):
        options = parse(pretrain.Options, command[1:])
        return time_to_loss.Run(options.max_steps, 0.0, needed / options.max_steps, [])

    monkeypatch.setattr(time_to_loss, "_train", train)
    best, runs = time_to_loss._shortest_run(Setting(peer_steps=1000), {"seed": 1, "data_path": "x"}, 1.0, 500)
    assert [run.steps for run in runs] == made
    assert (best and best.steps) == shortest


def test_one_command_compares_a_step_and_prints_json(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(shapes.SHAPES, "4.6M", shapes.SHAPES["tiny"])
    monkeypatch.setattr("benchmarks.steps.matmul_rate", lambda *_: 1e12)
    speed.main(Setting(only="step", samples=2, batch_size=2, max_seq_len=16, json=True, output_path=tmp_path))
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads((tmp_path / "speed.json").read_bytes())
    ours, theirs = printed["results"][0]["sides"].values()
    assert len(ours["samples"]) == len(theirs["samples"]) == 2
    assert theirs["gain"] == pytest.approx(ours["median"] / theirs["median"])


def test_both_sides_tune_a_lora_on_unequal_chats(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(shapes.SHAPES, "Qwen3-0.6B", TINY | {"qk_norm": True, "vocab_size": 6464, "vocab_padding": 64})
    monkeypatch.setattr("benchmarks.chats.UPDATES", 2)
    speed.main(Setting(only="chats_lora", repeats=2, batch_size=2, flash=False, json=True, output_path=tmp_path))
    sides = json.loads(capsys.readouterr().out)["results"][0]["sides"]
    assert {who: len(side["samples"]) for who, side in sides.items()} == {OURS: 2, "transformers": 2}


@pytest.mark.parametrize(
    ("only", "message"), [("sft", "needs data. Give --chats"), ("stpe", "no comparison 'stpe'"), ("dpo", "nope.json")]
)
def test_a_wrong_choice_is_named_before_anything_runs(only, message):
    with pytest.raises(UserError, match=message):
        speed.main(Setting(only=f"step,{only}", pairs=["nope.json"]))
