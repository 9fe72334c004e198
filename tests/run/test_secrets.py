"""A run with a credential among its template's arguments."""

import pytest

from tests import tiny
from tests.launching import train
from tests.resume.faults import stop_after
from tests.resume.kit import history, write_chats
from trainer.cli.eval import score
from trainer.config import load_config
from trainer.distributed.job import Job
from trainer.distributed.stopping import STOPPED_EXIT_CODE
from trainer.errors import UserError

SECRET = "hunter2-hunter2"
KEY = f"+data.template_args.api_key={SECRET}"
ADVICE = "+data.template_args.api_key=..."


def test_it_is_stored_nowhere_and_asked_for_where_it_is_needed(tiny_model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ api_key }}, {{ tone }}\n" + tiny.template("qwen2_5"))
    run, data = tmp_path / "run", write_chats(tmp_path / "chats.jsonl", 4)
    common = [f"data.path={data}", f"cache.dir={tmp_path / 'cache'}", "precision=fp32", "compile=off"]
    job = [*common, f"model.path={tiny_model('llama')}", f"run.dir={run}", f"data.eval_path={data}"]
    job += [f"data.chat_template={template}", "+data.template_args.tone=dry", "train.batch_size=2"]

    output = train([*job, KEY], before=stop_after(1), code=STOPPED_EXIT_CODE)
    refusal = train([*job, KEY + "3"], code=1)
    assert "holds a run with other data" in refusal
    output += refusal + train([*job, KEY])
    assert "at step 1 of 2" in output and SECRET not in output
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"config.yaml", "state.json", "finished.json", "chat_template.jinja"} <= {path.name for path in files}
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert "`api_key` in `chat_template_kwargs`" in (run / "final/README.md").read_text()

    for source in (run, run / "final"):
        overrides = [*common, f"model.path={source}"]
        with pytest.raises(UserError) as refused:
            score(load_config(overrides), Job(1), overrides)
        assert ADVICE in str(refused.value)
        scores = score(load_config([*overrides, KEY]), Job(1), [*overrides, KEY])
        assert scores["eval_loss"] == pytest.approx(history(run)[-1]["eval_loss"], rel=1e-6)
