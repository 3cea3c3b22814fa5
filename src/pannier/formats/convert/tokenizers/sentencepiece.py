"""SentencePiece BPE tokenizers (Llama 2, Mistral, Gemma), from either file they come in."""

import re
import struct

from pannier.formats.convert.checkpoint import damaged, unsupported
from pannier.formats.convert.output import Keys
from pannier.formats.convert.tokenizers import protobuf
from pannier.formats.convert.tokenizers.files import Step, TokenizerConfig, TokenizerFile, steps
from pannier.formats.convert.tokenizers.vocabulary import (
    Entry,
    TokenType,
    Vocabulary,
    added_entries,
)

SPACE = "▁"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")

# Field numbers in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_PIECE_TEXT, _PIECE_SCORE, _PIECE_TYPE = 1, 2, 3
_MODEL_TYPE, _BPE = 3, 2
_CHARACTER_MAP, _DUMMY_PREFIX, _COLLAPSE_SPACES = 2, 3, 4


def from_json(file: TokenizerFile, size: int, *, chats_open_with_bos: bool) -> Vocabulary:
    """llama.cpp joins the pair whose result scores highest, so a merge's rank becomes a score."""
    ranks: dict[str, int] = {}
    for left, right in file.model.merged_pairs():
        ranks.setdefault(left + right, len(ranks))
    entries = {
        token: Entry(text, _piece_type(text), -float(ranks.get(text, len(ranks))))
        for text, token in file.model.ids.items()
    }
    # Gemma lists its runs of spaces as added tokens, but text reaches them through the merges.
    added = [t for t in file.added_tokens if t.special or SPACE not in t.content]
    # llama.cpp prefixes a space to all text that follows a special token, or to none. A tokenizer
    # that prefixes only the very start of the text does not do so in a chat that opens with BOS.
    scheme = _prefix_scheme(file)
    prefix = scheme == "always" or (scheme == "first" and not chats_open_with_bos)
    return _vocabulary(entries | added_entries(added), size, prefix)


def _piece_type(text: str) -> TokenType:
    return TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL


def _prefix_scheme(file: TokenizerFile) -> str:
    scheme, escapes_spaces = "never", False
    for step in (*steps(file.normalizer), *steps(file.pre_tokenizer)):
        match step:
            case Step(type="Prepend", prepend="▁"):
                scheme = "always"
            case Step(type="Replace", pattern={"String": " "}, content="▁"):
                escapes_spaces = True
            case Step(type="Metaspace", replacement="▁"):
                escapes_spaces = True
                scheme = step.prepend_scheme or ("always" if step.add_prefix_space else "never")
            case Step(type="Split", pattern={"String": " "}) if escapes_spaces:
                pass
            case _:
                raise unsupported(f"an unrecognised pre-tokenizer ({step.type})")
    if not escapes_spaces:
        raise unsupported("an unrecognised pre-tokenizer (none)")
    return scheme


def from_model(data: bytes, config: TokenizerConfig, size: int) -> Vocabulary:
    try:
        fields = list(protobuf.fields(data))
        entries = dict(enumerate(_piece(value) for number, value in fields if number == _PIECES))
        sections = dict(fields)
        trainer = dict(protobuf.fields(sections[_TRAINER]))
        normalizer = dict(protobuf.fields(sections[_NORMALIZER]))
    except (ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
        raise damaged("tokenizer.model", "not a SentencePiece model") from error
    if trainer.get(_MODEL_TYPE) != _BPE:
        raise unsupported("a SentencePiece model that is not BPE")
    if normalizer.get(_CHARACTER_MAP) or normalizer.get(_COLLAPSE_SPACES, True):
        raise unsupported("a SentencePiece model that normalizes its text")
    added = [t for t in config.added_tokens if t.special or t.id not in entries]
    prefix = bool(normalizer.get(_DUMMY_PREFIX, True))
    return _vocabulary(entries | added_entries(added), size, prefix)


def _piece(message: bytes) -> Entry:
    piece = dict(protobuf.fields(message))
    text, kind = piece[_PIECE_TEXT].decode(), TokenType(piece.get(_PIECE_TYPE, TokenType.NORMAL))
    (score,) = struct.unpack("<f", piece.get(_PIECE_SCORE, bytes(4)))
    # llama.cpp looks for user-defined tokens before it escapes the spaces.
    return Entry(text.replace(SPACE, " ") if kind is TokenType.USER_DEFINED else text, kind, score)


def _vocabulary(entries: dict[int, Entry], size: int, space_prefix: bool) -> Vocabulary:
    # llama.cpp throws on a character that it can spell neither as a piece nor in bytes.
    texts = {entry.text for entry in entries.values()}
    if any(f"<0x{byte:02X}>" not in texts and chr(byte) not in texts for byte in range(256)):
        raise unsupported("a SentencePiece tokenizer without a token for every byte")
    settings: Keys = {"model": "llama", "pre": "default", "add_space_prefix": space_prefix}
    return Vocabulary.of(entries, size, settings)
