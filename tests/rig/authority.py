"""A home-made certificate authority, made with plain `openssl` commands as a user would."""

import ssl
import subprocess


class Authority:
    """Its own certificate has no key usage, and so fails the strict checks of Python 3.13."""

    def __init__(self, folder):
        folder.mkdir()
        self._folder = folder
        self.certificate = folder / "ca.pem"
        new_key = "-nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        (folder / "names").write_text("subjectAltName=IP:127.0.0.1\n")
        self._openssl(f"req -x509 {new_key} -days 1 -subj /CN={folder.name} -keyout ca.key -out ca.pem")
        self._openssl(f"req {new_key} -subj /CN=server -keyout server.key -out server.csr")
        self._openssl("x509 -req -in server.csr -CA ca.pem -CAkey ca.key -days 1 -extfile names -out server.pem")

    def tls(self):
        """Returns the context of a server on 127.0.0.1 whose certificate this authority has signed."""
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.certify(context)
        return context

    def certify(self, context):
        context.load_cert_chain(self._folder / "server.pem", self._folder / "server.key")

    def _openssl(self, words):
        subprocess.run(["openssl", *words.split()], cwd=self._folder, check=True, capture_output=True)
