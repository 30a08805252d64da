"""Which code a run was started from."""

import subprocess


def git_tags() -> dict[str, str]:
    """MLflow's tags for the current folder's commit, or none outside a repository."""
    if not (commit := _git("rev-parse", "--verify", "--quiet", "HEAD")):
        return {}
    dirty = bool(_git("status", "--porcelain", "--untracked-files=no"))
    return {"mlflow.source.git.commit": commit, "mlflow.source.git.dirty": str(dirty).lower()}


def _git(*arguments: str) -> str:
    try:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
