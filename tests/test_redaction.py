"""What counts as a credential, and what only sounds like one."""

import pytest

from raytrain.redaction import HIDDEN, is_masked, is_same_setting, redact, redact_settings
from raytrain.tracking.address import TrackingAddress

ISSUED = "hf_" + "Dummy0" * 6


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://ann:hun/ter2@db/x", "postgresql://***@db/x"),
        ("redis://:h@n?t#er/2@db:6379/0", "redis://***@db:6379/0"),
        ("https://ann:12/hunter@host", "https://***@host"),
        ("https://hunter2@host/a.git", "https://***@host/a.git"),
        ("https://host/part#1.txt?sig=hunter2", "https://host/part#1.txt?sig=***"),
        ("abfs://box@site/x?sv=2024-11-04&sp=r&sig=a%2Fb", "abfs://box@site/x?sv=***&sp=***&sig=***"),
        (
            "s3://b/x?versionId=3&X-Amz-Date=1&X-Amz-Signature=ab",
            "s3://b/x?versionId=3&X-Amz-Date=***&X-Amz-Signature=***",
        ),
        ("https://host/a?id=3&token=x&split=train#sha256=ab", "https://host/a?id=3&token=***&split=train#sha256=ab"),
        ("https://host/a?t=Zq8xK2mP0vLw7RtY", "https://host/a?t=***"),
        ("https://host/a?Zq8xK2mP0vLw7RtY", "https://host/a?***"),
        ("mssql:///?odbc_connect=UID%3Dann%3BPWD%3Dhunter2", "mssql:///?odbc_connect=***"),
        ("host=db password=hunter2 user=ann", f"host=db password={HIDDEN} user=ann"),
        ("run.py --api-key hunter2 --lr 1", f"run.py --api-key {HIDDEN} --lr 1"),
        ("train a.yaml data.args.hf_token=hunter2", f"train a.yaml data.args.hf_token={HIDDEN}"),
        ("{'secret': 'two words'}", f"{{'secret': '{HIDDEN}'}}"),
        (f"401 for {ISSUED}.", f"401 for {HIDDEN}."),
    ],
)
def test_a_credential_in_text_is_hidden_and_the_rest_is_kept(text, shown):
    assert redact(text) == redact(shown) == shown
    assert is_masked(shown)


@pytest.mark.parametrize(
    "text",
    [
        TrackingAddress("http://mlflow:5000").how_to_view("1", "abc"),
        "https://host/get?id=1A2b3C4d5E6f7G8h9I0j&split=train&config=wikitext-103-raw-v1",
        "s3://bucket/part-?-of-00010.parquet",
        "hf://datasets/team/set@main/a.txt",
        "http://127.0.0.1:80/logo@2x.png and http://files:8080/logo@2x.png",
        "postgresql://ann:${env:PASSWORD}@db/x?sig=${env:SIG}",
        "Set data.args.api_key='${env:API_KEY}' or data.end_token=<|endoftext|>. The password is wrong.",
        "***",
    ],
)
def test_text_without_a_credential_is_shown_whole(text):
    assert redact(text) == text
    assert not is_masked(text)


@pytest.mark.parametrize(
    "arguments",
    [
        {"api_key": "x"},
        {"apiKey": "x"},
        {"PGPASSWORD": 1234},
        {"aws_access_key_id": "x"},
        {"token": "dummytoken"},
        {"key": "Zq8xK2mP0v"},
        {"api_key_for_eval": "Zq8xK2mP0v"},
        {"login": ISSUED},
    ],
)
def test_a_secret_argument_or_tag_is_hidden(arguments):
    hidden = dict.fromkeys(arguments, HIDDEN)
    assert redact_settings({"model": {"args": {"inner": [arguments]}}}) == {"model": {"args": {"inner": [hidden]}}}
    assert redact_settings(arguments, "data.valid") == redact_settings(arguments, "tracking.tags") == hidden


def test_what_only_sounds_like_a_secret_is_kept():
    arguments = {
        "tokenizer": "bert-base-uncased",
        "end_token": "END_OF_TEXT",
        "token": "<|endoftext|>",
        "token_mixer": "MLP-Mixer-B16",
        "sample_tokens": 5,
        "num_key_value_heads": 8,
        "pad_token_id": 0,
        "sort_key": "LENGTH-DESC",
        "key": "pixel_values",
        "feature_key": "SalePrice",
        "use_auth_token": True,
        "api_key_env": "MY_API_KEY",
        "credentials": "keys/site.json",
        "password": "${env:PASSWORD}",
        "author": "A. N. Other-1",
    }
    settings = {
        "data": {"args": arguments, "columns": {"password": "password"}, "template": "secret={a} token=abcdefgh"}
    }
    assert redact_settings(settings) == settings


def test_the_value_of_a_secret_variable_is_hidden_under_any_name(monkeypatch):
    monkeypatch.setenv("SITE_API_KEY", "dummy-value")
    monkeypatch.setenv("TOKENIZER_NAME", "bert-base-uncased")
    assert redact("dummy-value, bert-base-uncased") == f"{HIDDEN}, bert-base-uncased"
    assert redact_settings("dummy-value", "model.args.k") == HIDDEN


@pytest.mark.parametrize(
    ("key", "old", "new", "same"),
    [
        ("data.train", ["https://h/a?id=3&sig=***"], ["https://h/a?X-Amz-Date=2&id=3&sig=new"], True),
        ("data.train", ["https://h/a?id=3&sig=***"], ["https://h/a?id=4&sig=***"], False),
        ("data.train", ["https://h/a?id=3"], ["https://h/a?id=4"], False),
        ("data.train", ["https://h/a?***"], ["https://h/a?id=3&sig=***#sha256=ab"], True),
        ("data.train", ["https://h/a?***"], ["https://h/ab?id=3"], False),
        ("data.train", ["abfs://***@site/a"], ["abfs://box@site/a"], True),
        ("model.args.api_key", "in-the-clear", HIDDEN, True),
        ("model.args.api_key", HIDDEN, "${env:UNSET_KEY}", True),
        ("model.args.api_key", None, HIDDEN, False),
        ("data.args.db", "postgresql://ann:a/b@db/x", "${env:DATABASE}", True),
        ("data.args.db", "postgresql://***@db/y", "${env:DATABASE}", False),
        ("model.args.width", 1, 2, False),
        ("model.args.mark", "***", "---", False),
    ],
)
def test_only_a_change_beyond_the_credentials_counts(monkeypatch, key, old, new, same):
    monkeypatch.setenv("DATABASE", "postgresql://ann:hunter2@db/x")
    assert is_same_setting(key, old, new) == same
