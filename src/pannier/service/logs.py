"""The server's log: a rotating file, and the terminal."""

import logging
from logging.handlers import RotatingFileHandler

from pannier.core.settings import Settings
from pannier.core.sizes import MIB

_FILE_BYTES = 4 * MIB
_OLD_FILES = 3


def configure_logging(settings: Settings, console: bool = True) -> None:
    logger = logging.getLogger("pannier")
    logger.setLevel(logging.DEBUG if settings.debug else logging.INFO)
    logger.propagate = False
    for old in list(logger.handlers):
        logger.removeHandler(old)
        old.close()
    handlers: list[logging.Handler] = [
        logging.StreamHandler() if console else logging.NullHandler()
    ]
    problem = None
    try:
        settings.log_file.parent.mkdir(parents=True, exist_ok=True)
        handlers.append(
            RotatingFileHandler(settings.log_file, "a", _FILE_BYTES, _OLD_FILES, "utf-8")
        )
    except OSError as error:
        problem = error.strerror
    for handler in handlers:
        handler.setFormatter(
            logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
        )
        logger.addHandler(handler)
    if problem:
        logger.warning(
            "cannot write %s: %s; set PANNIER_CACHE to keep a log", settings.log_file, problem
        )
