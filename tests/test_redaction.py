import pytest

from raytrain.redaction import redact
from raytrain.tracking.address import TrackingAddress

LINK = TrackingAddress("http://mlflow:5000").how_to_view("1", "abc")


def test_the_link_to_a_run_is_shown_whole():
    assert redact(f"See {LINK}") == "See http://mlflow:5000/#/experiments/1/runs/abc?workflowType=machine_learning"


@pytest.mark.parametrize(
    "url", ["https://host/a?sig=hunter2", "https://host/part#1.txt?sig=hunter2", f"{LINK}&sig=hunter2"]
)
def test_any_other_query_is_hidden(url):
    assert redact(url) == f"{url.partition('?')[0]}?***"
