"""Text on which tokenizers with different splitting rules disagree."""

CORPUS = [
    "Why is the sky blue?",
    "def add(a,b):\n\treturn a+b  # sum\n\n\nif x>=10: print(f'{x!r}')\r\n",
    "fn main() {\n        let p = &mut v[0..n];\n    }\n// a/b//c\n",
    "She said, \"it's fine\", and they'd left; I'LL don't “curly” ‘quotes’ — dash…",
    "天空为什么是蓝色的？東京タワーへ行きます。",
    "emoji 🙂🙂 👩‍👩‍👧 🇳🇴 ❤️!",
    "1 12 123 1234 12345678 3.14159 1,000,000 2024-01-31 x86_64 ٣٤٥",
    "a  b   c    d        e \n \n  f\t\tg   ",
    "   leading spaces, camelCaseWords and SHOUTING",
    "naïve café Ünïcödé Ελληνικά русский текст",
    "https://example.org/a?b=c&d=%20 <tag attr='1'/> $5.00 #1 @you",
    "",
]
