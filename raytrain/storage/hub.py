"""The Hugging Face hub, through huggingface_hub."""

from typing import Any

from huggingface_hub import HfFileSystem, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]


class FileSystem(HfFileSystem):
    """The library's file system, which caches listings. That is safe, since raytrain names each file by its commit."""

    def __init__(self, idle_seconds: float, **options: Any) -> None:
        super().__init__(**options)
        self._idle_seconds = idle_seconds

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        """Reads a range with one request. The library would list the folder, read ahead, and retry by itself."""
        if start is None or end is None:
            return bytes(super().cat_file(path, start, end, **options))
        file: Any = self.resolve_path(path)
        url = hf_hub_url(file.repo_id, file.path_in_repo, repo_type=file.repo_type, revision=file.revision)
        headers = {**build_hf_headers(), "Range": f"bytes={start}-{end - 1}"}
        reply = get_session().get(url, headers=headers, timeout=self._idle_seconds, follow_redirects=True)
        hf_raise_for_status(reply)
        return reply.content
