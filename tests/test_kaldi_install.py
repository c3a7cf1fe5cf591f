"""Installing Kaldi, with the download replaced by a stub."""

from bwe.kaldi import install


def test_process_that_waited_for_the_lock_does_not_install_again(tmp_path, monkeypatch):
    installed_prefixes = []

    async def record_installation(prefix):
        installed_prefixes.append(prefix)

    def install_while_waiting(lock, operation):
        """Simulate another process that holds the lock and completes its installation."""
        monkeypatch.setattr(install.fcntl, "flock", lambda lock, operation: None)
        install.install_kaldi(tmp_path)

    monkeypatch.setattr(install, "find_spec", lambda name: True)
    monkeypatch.setattr(install, "_install_packages", record_installation)
    monkeypatch.setattr(install.fcntl, "flock", install_while_waiting)
    install.install_kaldi(tmp_path)
    assert installed_prefixes == [tmp_path]
