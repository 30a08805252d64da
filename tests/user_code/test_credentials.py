"""Which modules hold a key."""

from pathlib import Path

import pytest

from raytrain.user_code.code import collect
from raytrain.user_code.credentials import credentials_in

ISSUED = "hf_" + "Dummy0" * 6


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("HF_TOKEN = 'dummy-value'", "HF_TOKEN"),
        ("user, password = 'ann', 'dummy-value'", "password"),
        ("self.api_key: str = given or 'dummy-value'", "api_key"),
        ("os.environ['WANDB_API_KEY'] = 'dummy-value'", "WANDB_API_KEY"),
        ("found = os.getenv('SITE_TOKEN', 'dummy-value')", "SITE_TOKEN"),
        ("login(token='dummy-value')", "token"),
        ("headers = {'Authorization': 'Basic ZHVtbXk='}", "Authorization"),
        ("def connect(host, secret=b'dummy-value'): pass", "secret"),
        ("parser.add_argument('--api-key', default='dummy-value')", "--api-key"),
        ("DB = 'postgresql://ann:dum/my@db/x'", "DB"),
        ("read('https://host/a?sig=dummy-value')", "a password or key"),
        (f"# login {ISSUED}", "a key"),
    ],
)
def test_a_credential_is_found_by_line_and_name_unless_it_is_marked(line, name):
    assert credentials_in(f"import os\n{line}\n") == [(2, name)]
    assert credentials_in(f"import os\n{line}  # pragma: allowlist secret\n") == []


def test_code_that_only_speaks_of_keys_and_tokens_holds_none():
    text = '''
"""Reads postgresql://user:password@host/db."""
API_KEY = os.environ["API_KEY"]
TOKEN_VARIABLE, KEY, END_TOKEN, TOKEN = "HF_TOKEN", "input_ids", "END_OF_TEXT", "<|image|>"
URL, OTHER = f"postgresql://{user}:{password}@db/x", "postgresql://{}:{}@db/x?sslmode=require"
DATA = "https://host/get?hash=0a1b2c3d4e5f6a7b8c9d&key=" + API_KEY
rows.sort(key=len)
token = batch.get("token", None)
state = {"key": "encoder.layers.0.weight", "password": "", "secret": "<your secret>", "api_key": "api_key"}
'''
    assert credentials_in(text) == []


def test_a_package_leaves_behind_a_module_of_keys_that_it_does_not_use():
    Path("lab").mkdir()
    for name, text in {"__init__": "", "net": "", "login": "HF_TOKEN = 'dummy-value'"}.items():
        Path(f"lab/{name}.py").write_text(text)
    assert list(collect(["lab.net"], ["."], {}).sources) == ["lab/__init__.py", "lab/net.py"]
    Path("lab/net.py").write_text("from . import login")
    assert "lab/login.py" in collect(["lab.net"], ["."], {}).sources
