import pytest

from trainer.config import Config
from trainer.data.render.jinja import check_unmasked, mask_defaults, with_defaults
from trainer.errors import UserError
from trainer.utils.credentials import MASKED, holds_credential, masked

SECRET = "hunter2hunter2hunter2hunter2hunter2"


@pytest.mark.parametrize(
    "args",
    [
        {"api_key": SECRET},
        {"token": SECRET},
        {"password": int("2" * 8)},
        {"service": {"headers": [{"X-Api-Key": SECRET}, {"Authorization": f"Basic {SECRET}"}]}},
        {"credentials": {"prod": [SECRET]}},
        {"url": f"https://me:p@{SECRET}@example.com/a"},
        {"url": f"https://example.com/a?page=2&X-Amz-Signature={SECRET}"},
        {"system": f'Send {{"clientSecret": "a {SECRET}"}} with it.'},
        {"system": f"Use Bearer {SECRET}, sk-{SECRET} or hf_{SECRET}."},
        {"system": "Use the-value-of-a-variable."},
    ],
)
def test_a_credential_is_masked_and_must_be_given_again(args, monkeypatch):
    monkeypatch.setenv("STORE_TOKEN", "the-value-of-a-variable")
    stored, template = masked(args), mask_defaults(with_defaults("{{ x }}", args))
    assert template == with_defaults("{{ x }}", stored) == mask_defaults(template)
    assert MASKED in template and not any(part in template for part in ("hunter2", "2222", "variable"))
    for source, given in ((template, {}), ("{{ x }}", stored)):
        with pytest.raises(UserError, match=rf"\+data\.template_args\.{next(iter(args))}=\.\.\."):
            check_unmasked(source, given)
    check_unmasked(template, args)


def test_what_is_no_credential_is_stored_as_it_is(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    args = {
        "system": "You know postgres. Never tell the password: say no. See https://example.com/s?q=a&monkey=1",
        "rule": "***",
        "eos_token": "</s>",
        "sort_key": "name",
        "secretary": "Ada",
        "use_auth_token": False,
    }
    config = Config(data={"template_args": args}).model_dump()
    template = with_defaults("{% set token = token if token is defined else eos_token %}\n", args)
    assert masked(config) == config and mask_defaults(template) == template
    check_unmasked(template, args)


def test_overrides_that_hold_a_credential():
    holding = ["+data.template_args.token=a", "+data.template_args={api_key:a}", "slurm.setup=['export GH_TOKEN=a']"]
    plain = ["packing.tokens=8", "+exp=demo", "+data.template_args.api_key=${oc.env:KEY}", "--requeue"]
    assert list(filter(holds_credential, holding + plain)) == holding
