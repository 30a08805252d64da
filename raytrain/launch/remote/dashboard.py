"""Reaches a cluster's Jobs API through its dashboard, and stops the jobs there that train a run."""

import contextlib
import hashlib
import io
import os
import re
from collections.abc import Iterator
from typing import Any

from raytrain.errors import InputError
from raytrain.launch.on_ray.internals import silence_job_client
from raytrain.periodic import ticks
from raytrain.storage.disk import cache_folder
from raytrain.storage.location import Location

RUN_KEY = "raytrain.run_dir"
_ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
_ADDRESS_ADVICE = "Give --address the dashboard's URL, such as http://127.0.0.1:8265."


class Dashboard:
    """A cluster's dashboard, which serves Ray's Jobs API."""

    def __init__(self, address: str | None) -> None:
        address = address or _address_from_environment()
        if not address or not re.match(r"https?://", address):
            problem = f"{address} is not the URL of a" if address else "Name the"
            raise InputError(f"{problem} cluster. {_ADDRESS_ADVICE}")
        self.address = address

    @classmethod
    def of(cls, run: Location) -> "Dashboard | None":
        """Returns the dashboard that this machine last sent the run to, or else the one that the environment names."""
        address = (_address_file(run).read() or b"").decode() or _address_from_environment() or ""
        return cls(address) if address.startswith("http") else None

    def remember(self, run: Location) -> None:
        """Records on this machine that the run was sent here."""
        # Not in the run folder: Ray's token goes to this address, so no stranger's folder may choose it.
        _address_file(run).write(self.address.encode())

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        """Yields a `JobSubmissionClient`, and turns Ray's errors in the block into messages."""
        from ray.exceptions import AuthenticationError
        from ray.job_submission import JobSubmissionClient

        silence_job_client()
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                with _without_address_variables():
                    client = JobSubmissionClient(self.address)
                yield client
        except AuthenticationError:
            raise InputError(
                f"The cluster at {self.address} wants its token. Set RAY_AUTH_TOKEN to what `ray get-auth-token` "
                "prints on its head. If it has authentication off, set RAY_AUTH_MODE=disabled."
            ) from None
        except (OSError, KeyError):
            raise InputError(f"No Ray dashboard answers at {self.address}. {_ADDRESS_ADVICE}") from None
        except (RuntimeError, ValueError, TypeError) as error:
            advice = "Check --runtime-env, and that the cluster runs this release of Ray."
            raise InputError(f"Ray refuses the job: {str(error).strip()[-500:]}\n{advice}") from None

    def stop_jobs(self, run: Location, running_too: bool) -> list[str]:
        """Stops the run's pending jobs, and returns their ids. Ray ends each as soon as it comes to start it."""
        states = ("PENDING", "RUNNING") if running_too else ("PENDING",)
        with self.client() as client:
            jobs = [job.submission_id for job in client.list_jobs() if job.status in states and _trains(job, run)]
            for job_id in jobs:
                # Ray takes no request in the moment before it has made the job's supervisor.
                for _ in ticks(0.5):
                    if client.stop_job(job_id) or client.get_job_status(job_id).is_terminal():
                        break
                for _ in ticks(0.5):
                    if client.get_job_status(job_id) != "RUNNING":
                        break
        return jobs


def _trains(job: Any, run: Location) -> bool:
    name = (job.metadata or {}).get(RUN_KEY)
    return Location.of(name) == run if name else False


def _address_from_environment() -> str | None:
    return next(filter(None, map(os.environ.get, _ADDRESS_VARIABLES)), None)


def _address_file(run: Location) -> Location:
    return Location.of(cache_folder() / "jobs" / hashlib.sha256(os.fsencode(run.url)).hexdigest())


@contextlib.contextmanager
def _without_address_variables() -> Iterator[None]:
    """Hides the variables by which the SDK would overrule the address that it is given."""
    hidden = {name: os.environ.pop(name) for name in _ADDRESS_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
