from trainer.config import Config
from trainer.utils.credentials import redact, shareable


def test_credentials_are_masked_wherever_they_stand(monkeypatch):
    monkeypatch.setenv("STORE_TOKEN", "opaque-value")
    config = {
        "wandb_api_key": "abc",
        "data": {"path": ["s3://id:pw@bucket/a", "https://example.com/a?sig=x", "/mnt/opaque-value/a"]},
        "run": {"name": "hf_" + "a" * 34, "dir": "HF_TOKEN=abc next"},
        "slurm": {"setup": ["login --with anything"]},
    }
    assert shareable(config) == {
        "wandb_api_key": "***",
        "data": {"path": ["s3://***@bucket/a", "https://example.com/a?***", "/mnt/***/a"]},
        "run": {"name": "hf_***", "dir": "HF_TOKEN=*** next"},
    }


def test_ordinary_settings_are_left_alone():
    config = Config().model_dump() | {"eos_token": "</s>", "path": "data/part-?.jsonl"}
    assert redact(config) == config
