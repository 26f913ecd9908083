"""A certificate authority that only one trial run trusts, so that its proxy can tell a download from an upload."""

import functools
import re
import secrets
import ssl
import subprocess
from pathlib import Path

_CONFIGURATION = """
[req]
distinguished_name = req
[authority]
basicConstraints = critical, CA:true
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[server]
authorityKeyIdentifier = keyid
subjectAltName = {}
"""


class Authority:
    def __init__(self, folder: Path) -> None:
        """Raises OSError if the `openssl` command is missing or fails."""
        self._folder, self.certificate = folder, folder / "authority.pem"
        folder.mkdir()
        (folder / "authority.cnf").write_text(_CONFIGURATION.format("DNS:none"))
        self._openssl("ecparam -genkey -name prime256v1 -out key.pem")
        request = "req -new -key key.pem -config authority.cnf"
        self._openssl(f"{request} -x509 -extensions authority -subj /CN=oomwise-trial-run -out authority.pem")
        self._openssl(f"{request} -subj /CN=oomwise-download -out request.pem")
        self.context_for = functools.cache(self._make_context)

    def _make_context(self, host: str) -> ssl.SSLContext:
        kind = "IP" if re.fullmatch(r"[\d.]+|.*:.*", host) else "DNS"
        serial = secrets.randbits(63)
        (self._folder / f"{serial}.cnf").write_text(_CONFIGURATION.format(f"{kind}:{host}"))
        self._openssl(
            f"x509 -req -in request.pem -CA authority.pem -CAkey key.pem -set_serial {serial} "
            f"-extfile {serial}.cnf -extensions server -out {serial}.pem"
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._folder / f"{serial}.pem", self._folder / "key.pem")
        return context

    def _openssl(self, words: str) -> None:
        done = subprocess.run(["openssl", *words.split()], cwd=self._folder, capture_output=True, text=True)
        if done.returncode:
            raise OSError(f"openssl failed: {done.stderr.strip()}")
