import os


class LoadGate:
    """Makes a real load as slow as a test wants: the child reads its chat template from a pipe."""

    TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"

    def __init__(self, path):
        self.path = path
        os.mkfifo(path)
        self.options = {"chat-template-file": path}

    def open(self):
        """Lets one load through, and waits for one to come."""
        self.path.write_text(self.TEMPLATE)
