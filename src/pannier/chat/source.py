"""Everything a model says about how it wants to be prompted."""

import msgspec


class TemplateSource(msgspec.Struct, frozen=True):
    # The manifest's template layer.
    go: str = ""
    # The GGUF's `tokenizer.chat_template`.
    jinja: str = ""
    # Names from the manifest's config.
    renderer: str = ""
    parser: str = ""
    architecture: str = ""
    # The text of the first and last token of a sequence.
    bos: str = ""
    eos: str = ""
