"""OLMo 3, which llama.cpp runs as olmo2."""

from pannier.formats.dialects.dialect import Dialect

DIALECT = Dialect(("olmo3",), lambda model: model.become("olmo2"))
