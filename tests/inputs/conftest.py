from tests.git.conftest import lose, opened

__all__ = ["lose", "opened"]
