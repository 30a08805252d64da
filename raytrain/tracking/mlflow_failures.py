"""Says why a call to MLflow failed, and what to do about it."""

import ssl
from collections.abc import Iterator


class DeletedError(Exception):
    """MLflow takes nothing more for a run, since someone has deleted it or its experiment."""


def explain(error: Exception, otherwise: str = "") -> str:
    """Shortens an error of MLflow's to its cause and the way out. `otherwise` is the way out for an unknown cause."""
    if isinstance(error, DeletedError):
        return str(error)
    for cause in _chain(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"its certificate is not trusted: {cause.verify_message.rstrip('.')}. Use the host name that it was "
                "issued for, and set MLFLOW_TRACKING_SERVER_CERT_PATH to the file of the authority that signed it."
            )
        if isinstance(cause, ssl.SSLError) and cause.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return "it does not speak HTTPS. Begin its address with http://, or correct the port."
    text = " ".join(str(error).split())  # For the rest MLflow has one class, so only the text tells.
    if "Host header" in text:
        return "it refuses this host name. Add the name to the server's --allowed-hosts."
    is_silent = "Connection" in text or "timeout" in text.lower()
    return f"{'it does not answer' if is_silent else text[:300].rstrip('.')}. {otherwise}".rstrip()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
