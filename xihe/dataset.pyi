from dataset import *  # noqa: F403  # for type checkers in a clone, which do not follow xihe.__path__
