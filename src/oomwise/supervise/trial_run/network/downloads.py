"""Tells the requests that download a model or a data set from all others."""

import os
import re
from urllib.parse import urljoin, urlsplit

# Their repositories are found by queries and by names with no extension, and a GET changes nothing there.
_REPOSITORY_HOSTS = {"huggingface.co", "hf.co", "hf-mirror.com", "github.com", "api.github.com"}
# The one read of the Hub that is a POST.
_FILE_SIZES = re.compile(r"/api/(models|datasets|spaces)/([^/]+/){1,2}paths-info/[^/]+$")
_FILE_NAME = re.compile(
    r"\.(7z|bz2|gz|rar|tar|tgz|xz|zip|zst|bin|ckpt|gguf|h5|hdf5|model|msgpack|onnx|pb|pickle|pkl|pt|pth|pyth|safetensors"
    r"|tiktoken|weights|arrow|bpe|csv|data|json|jsonl|mat|npy|npz|parquet|tsv|txt|vec|ya?ml|flac|jpe?g|mp[34]|png|ttf|wav"
    r"|allx|ally|graph|index|t?[xy])$",
    re.IGNORECASE,
)
_HUB_ALIAS = "hub.invalid"


class Downloads:
    def __init__(self) -> None:
        self._hub = urlsplit(os.environ.get("HF_ENDPOINT", "")).netloc
        self._redirects: set[tuple[str | None, str]] = set()

    def variables(self) -> dict[str, str]:
        """A mirror of the Hub may be on this machine, whose names lead the job to its own loopback."""
        mirror = {"HF_ENDPOINT": self.as_the_job_names(os.environ["HF_ENDPOINT"])} if self._hub else {}
        return mirror | {"HF_HUB_DISABLE_XET": "1"}  # whose reads and writes look alike

    def as_the_job_names(self, text: str) -> str:
        return text.replace(f"//{self._hub}", f"//{_HUB_ALIAS}") if self._hub else text

    def real_url(self, url: str) -> str:
        parts = urlsplit(url)
        return parts._replace(netloc=self._hub).geturl() if parts.hostname == _HUB_ALIAS else url

    def is_repository(self, host: str | None) -> bool:
        return host in (*_REPOSITORY_HOSTS, _HUB_ALIAS)

    def is_download(self, method: str, url: str, has_body: bool = False) -> bool:
        """A GET with a query, or of no file, may be a notification or a heartbeat."""
        parts = urlsplit(url)
        is_repository = self.is_repository(parts.hostname)
        if method not in ("GET", "HEAD") or has_body:
            return method == "POST" and is_repository and bool(_FILE_SIZES.search(parts.path))
        is_file = bool(_FILE_NAME.search(parts.path)) and not parts.query
        return is_repository or is_file or (parts.hostname, parts.path) in self._redirects

    def follow(self, url: str, location: str) -> None:
        target = urlsplit(urljoin(url, location))
        self._redirects.add((target.hostname, target.path))
