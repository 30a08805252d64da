"""What S3 asks of a client beyond reading and writing: credentials that expire, policies, and multipart uploads."""

import json
import shlex
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qsl

import botocore.session
import pytest

from raytrain.errors import StorageError
from raytrain.storage import filesystems, retries
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY
from tests.support.docs import blocks
from tests.support.proxy import SLOW_DOWN, Proxy, refusal
from tests.support.runs import train

EXPIRED = refusal(400, "ExpiredToken", "The provided token has expired.")
DENIED = refusal(403, "AccessDenied", "Access Denied")
LARGE = 100 << 20  # s3fs sends this much in parts.


def client(service, minio):
    keys = {name.lower(): minio[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    return botocore.session.Session().create_client(
        service, "us-east-1", endpoint_url=minio["AWS_ENDPOINT_URL"], **keys
    )


@pytest.fixture
def no_keys(s3, monkeypatch, workspace):
    """Leaves the AWS client only a config file, which does not exist yet."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(workspace / name))
    monkeypatch.setattr(retries, "_UNPROVEN_SECONDS", 60)  # However busy the machine is.
    return workspace / "AWS_CONFIG_FILE"


def issued(minio, minutes):
    """A role's credentials. With under ten minutes to go, botocore must refresh them before each request."""
    expiry = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
    keys = {"AccessKeyId": minio["AWS_ACCESS_KEY_ID"], "SecretAccessKey": minio["AWS_SECRET_ACCESS_KEY"]}
    return json.dumps({"Version": 1, **keys, "Token": "", "Expiration": expiry})


@pytest.fixture
def role(no_keys, minio, monkeypatch):
    """The endpoint from which a container gets its role's credentials. It first answers with its `faults`."""
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    with Proxy() as endpoint:
        endpoint.faults = []
        endpoint.rule = lambda request: endpoint.faults.pop() if endpoint.faults else (200, issued(minio, 5).encode())
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", endpoint.url)
        yield endpoint


@pytest.mark.parametrize("fault", ["unavailable", "stale"])
def test_a_write_outlasts_a_role_whose_credentials_fail_to_refresh(s3, role, minio, monkeypatch, fault):
    monkeypatch.setattr(retries, "_UNPROVEN_SECONDS", 0)
    file = Location(f"{s3.run}/file")
    file.write(b"first")
    # botocore itself asks an endpoint that is down three times.
    role.faults += [(503, b"")] * 6 if fault == "unavailable" else [(200, issued(minio, -1).encode())] * 3
    with RETRY_POLICY.retrying_for(600):
        file.write(b"second")
    assert (role.faults, file.read()) == ([], b"second")


def test_a_new_process_outlasts_a_short_fault_of_its_role(s3, role):
    role.faults += [(503, b"")] * 3
    assert Location(f"{s3.run}/claim").create(b"mine")


def test_a_credential_process_that_is_missing_is_never_taken_for_a_missing_file(s3, no_keys, minio):
    program = Path("keys").absolute()
    program.write_text(f"#!/bin/sh\necho {shlex.quote(issued(minio, 5))}\n")
    program.chmod(0o700)
    no_keys.write_text(f"[default]\ncredential_process = {program}\n")
    file = Location(f"{s3.run}/file")
    file.write(b"x")
    program.rename("away")
    with pytest.raises(StorageError, match="no credentials"):
        file.read()
    Path("away").rename(program)
    assert file.read() == b"x"


@pytest.mark.timeout(60)
@pytest.mark.parametrize("config", ["", "[default]\ncredential_process = false\n"])
def test_credentials_that_have_never_worked_are_not_waited_for(s3, no_keys, monkeypatch, config):
    monkeypatch.setattr(retries, "_UNPROVEN_SECONDS", 0.5)
    no_keys.write_text(config)
    with RETRY_POLICY.retrying_for(600), pytest.raises(StorageError, match="AWS_SECRET_ACCESS_KEY") as caught:
        Location(f"{s3.run}/file").read()
    assert "outage_seconds" not in str(caught.value)


def test_credentials_that_the_nodes_check_has_used_are_waited_for_from_the_first_request(s3, no_keys, monkeypatch):
    monkeypatch.setattr(retries, "_UNPROVEN_SECONDS", 0)
    monkeypatch.setattr(filesystems, "_proven", set())
    filesystems.trust_credentials(s3.run)
    with RETRY_POLICY.retrying_for(0.5), pytest.raises(StorageError, match="outage_seconds"):
        Location(f"{s3.run}/file").read()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("action", [Location.read, Location.info, Location.names, lambda file: file.write(b"x")])
def test_an_expired_token_in_the_environment_is_named_at_once(s3, action):
    """The reply to a HEAD request has no body, and so no code."""
    file = Location(f"{s3.run}/file")
    file.write(b"x")
    s3.rule = lambda request: EXPIRED
    with RETRY_POLICY.retrying_for(600), pytest.raises(StorageError, match="have expired. Renew them"):
        action(file)


def test_a_credentials_file_is_read_again_when_its_token_expires(s3, no_keys, minio):
    def write_keys(key_id):
        secret = minio["AWS_SECRET_ACCESS_KEY"]
        no_keys.write_text(f"[default]\naws_access_key_id = {key_id}\naws_secret_access_key = {secret}\n")

    def expire(request):
        if "Credential=earlier/" not in request.headers["Authorization"]:
            return None
        write_keys(minio["AWS_ACCESS_KEY_ID"])
        return EXPIRED

    write_keys("earlier")
    s3.rule = expire
    assert Location(f"{s3.run}/claim").create(b"mine")


@pytest.mark.parametrize("code", ["OperationAborted", "ConditionalRequestConflict"])
@pytest.mark.parametrize("rival", [None, b"theirs"])
def test_a_conditional_write_that_meets_another_is_tried_again(s3, code, rival):
    claim = Location(f"{s3.run}/claim")
    if rival:
        claim.write(rival)
    conflicts = [refusal(409, code, "A conflicting operation is in progress.")] * 3
    s3.rule = lambda request: conflicts.pop() if conflicts else None
    assert claim.create(b"mine") == (rival is None)
    assert claim.read() == (rival or b"mine")


def test_a_403_for_a_missing_key_names_the_permission_and_not_the_keys(s3):
    """MinIO answers 404 even without ListBucket."""
    s3.rule = lambda request: DENIED
    with pytest.raises(StorageError, match="s3:ListBucket") as caught:
        Location(f"{s3.run}/run.json").read()
    assert "AWS_SECRET_ACCESS_KEY" not in str(caught.value)


def documented_policy(bucket):
    text = next(text for _, text in blocks("storage.md") if "Statement" in text)
    return text.replace("my-bucket", bucket.removeprefix("s3://"))


def assume(policy, minio, monkeypatch):
    role = {"RoleArn": "arn:aws:iam::123456789012:role/test", "RoleSessionName": "test", "Policy": policy}
    keys = client("sts", minio).assume_role(**role)["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])


class Uploads:
    """Begins multipart uploads, and tells which of them are left. MinIO lists those of all its buckets."""

    def __init__(self, bucket, minio):
        self._bucket = bucket.removeprefix("s3://")
        self._client = client("s3", minio)
        self._begun = []

    def begin(self, key):
        upload = self._client.create_multipart_upload(Bucket=self._bucket, Key=key)["UploadId"]
        self._client.upload_part(Bucket=self._bucket, Key=key, UploadId=upload, PartNumber=1, Body=b"part")
        self._begun.append(upload)

    def keys(self):
        uploads = self._client.list_multipart_uploads(Bucket=self._bucket).get("Uploads", [])
        return {upload["Key"] for upload in uploads if upload["UploadId"] in self._begun}


DEAD = "runs/a/checkpoints/step-00000004-attempt-0001/model.safetensors"


def test_the_documented_policy_lets_a_run_resume_and_abort_only_its_own_dead_uploads(
    bucket, minio, monkeypatch, corpus
):
    assume(documented_policy(bucket), minio, monkeypatch)
    run = f"run.dir={bucket}/runs/a"
    train(run, "train.steps=2")
    uploads = Uploads(bucket, minio)
    others = {DEAD.replace("runs/a/", "runs/ab/"), "runs/prepared/shard"}
    for key in (DEAD, *others):
        uploads.begin(key)
    time.sleep(1)  # A file's time has whole seconds.
    assert train(run, "train.steps=5", "checkpoint.every_steps=1", "checkpoint.keep=1").attempts == 2
    assert uploads.keys() == others
    assert train(run, "train.steps=1", fresh=True).attempts == 1
    with pytest.raises(StorageError, match="s3:PutObject"):
        Location(f"{bucket}/elsewhere").write(b"x")


def test_an_upload_that_began_after_the_runs_end_is_left_to_its_writer(bucket, minio, corpus):
    run = f"run.dir={bucket}/runs/a"
    train(run, "train.steps=1")
    uploads = Uploads(bucket, minio)
    uploads.begin(DEAD)
    train(run, "train.steps=1")
    assert uploads.keys() == {DEAD}


def test_uploads_are_listed_page_by_page_and_no_further_than_the_folder(s3):
    """S3 sorts them by key. MinIO has only one page."""
    keys = ["earlier/a", "run/a", "run/b", "runs/a", "zebra/a"]
    listed = []
    aborted = []

    def one_to_a_page(request):
        if request.command == "DELETE":
            aborted.append(request.path.partition("?")[0].split("/", 2)[2])
            return 204, b""
        if "?uploads" not in request.path:
            return None
        key = next(key for key in keys if key > dict(parse_qsl(request.path))["key-marker"])
        listed.append(key)
        upload = f"<Upload><Key>{key}</Key><UploadId>1</UploadId><Initiated>2020-01-01T00:00:00Z</Initiated></Upload>"
        more = f"<NextKeyMarker>{key}</NextKeyMarker><NextUploadIdMarker>1</NextUploadIdMarker>"
        return 200, f"<Result>{upload}{more}<IsTruncated>true</IsTruncated></Result>".encode()

    end = Location(f"{s3.run}/end")
    end.write(b"x")
    s3.rule = one_to_a_page
    Location(s3.run).abort_uploads(before=end)
    assert (listed, aborted) == (["run/a", "run/b", "runs/a"], ["run/a", "run/b"])


@pytest.mark.parametrize("fault", [DENIED, SLOW_DOWN])
def test_a_run_finishes_although_its_uploads_cannot_be_listed(s3, corpus, fault):
    refused = []
    s3.rule = lambda request: (refused.append(request) or fault) if "?uploads" in request.path else None
    assert train(f"run.dir={s3.run}", "train.steps=1").state == "finished"
    assert refused


@pytest.mark.parametrize("fault", [SLOW_DOWN, refusal(404, "NoSuchUpload", "The upload may have been aborted.")])
def test_an_upload_that_fails_and_cannot_be_aborted_begins_again(s3, fault):
    failing = set()

    def fail_the_first_upload(request):
        upload = request.path.partition("uploadId=")[2].partition("&")[0]
        if upload and not failing:
            failing.add(upload)
        if upload not in failing:
            return None
        return DENIED if request.command == "DELETE" else fault

    s3.rule = fail_the_first_upload
    target = Location(f"{s3.run}/large")
    target.write(bytes(LARGE))
    assert (len(failing), target.info()["size"]) == (1, LARGE)
    target.remove()


def test_a_listing_keeps_the_scheme_that_was_given(bucket):
    file = Location(f"{bucket.replace('s3:', 's3a:')}/folder/file")
    file.write(b"x")
    assert file.parent.files() == [file]
