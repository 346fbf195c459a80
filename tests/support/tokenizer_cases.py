"""Texts to tokenize, and the means to run them through Quire's tokenizer."""

import json
import random
import subprocess

from support.build import ROOT, program

SAMPLES = [
    "",
    " ",
    "Hello",
    "  two before, two after  ",
    "It's 10:45; THEY'RE late, we'Ve 1234567 things to do… and I'ſ odd.\r\n\r\n\tNext\x0bline\x85end\u2028",
    "def f(x):\n    return {'a': x**2}  # why?\n\n\n\tif (a<=b && c!=0xFF) { y[i++] /= 3.14e-9; }\n",
    "Größe, déjà vu, İstanbul, ΟΔΟΣ, Привет, мир! Ǆ ẞ",
    "今天天气很好、我们去公园。カタカナとひらがなー ｶﾞ 한국어 문장 \u1112\u1161\u11ab",
    "مرحبا بالعالم ١٢٣ שָׁלוֹם नमस्ते दुनिया क़ি தமிழ் สวัสดีครับ ལྷ ሰላም ᠮᠣ\u180eᠩ",
    "👩‍👩‍👧‍👦 🇳🇿 👍🏽 ❤️ 1️⃣ 🫠 𝔘𝔫𝔦 𠜎",
    "½ ² Ⅷ ﬁ ㍿ ℌ Å Ω ｆｕｌｌ\u3000\u00a0\u2003\u200b\ufeff\ufffd",
    "e\u0301 a\u0323\u0307 a\u0307\u0323 o\u031b\u0323\u0302 \u0301\u0301 Z\u0351\u036b\u0343\u0334\u0345",
    "\x00\x01\x04\x1c\x7f ▁ ▁▁x Ġ Ċ <0x41> \U0010ffff",
]

RANGES = [
    (0x20, 0x7F),
    (0, 0x250),
    (0x300, 0x370),
    (0x370, 0x1100),
    (0x1100, 0x1200),
    (0x1E00, 0x3400),
    (0x4E00, 0xD800),
    (0xF900, 0x10000),
    (0x1D000, 0x1FB00),
]


def documents():
    """English prose and C++."""
    return [(ROOT / name).read_text() for name in ("LICENSE", "src/text/pattern.cpp")]


def fuzzed(seed, count, words=()):
    """Mixtures of random characters, white space, bits of the samples and `words`, whole and cut."""
    rng = random.Random(seed)

    def part():
        kind = rng.randrange(5)
        if kind == 0:
            return "".join(rng.choices("    \n\n\t\r\u00a0\u3000", k=rng.randint(1, 3)))
        if kind == 1:
            bounds = rng.choice(RANGES)
            return "".join(chr(rng.randrange(*bounds)) for _ in range(rng.randint(1, 4)))
        if kind == 2 and words:
            word = rng.choice(words)
            return word if rng.random() < 0.8 else word[: rng.randrange(len(word))]
        sample = rng.choice(SAMPLES[2:])
        start = rng.randrange(len(sample))
        return sample[start : start + rng.randint(1, 9)]

    return ["".join(part() for _ in range(rng.randint(1, 10))) for _ in range(count)]


def replies(folder, requests=()):
    """The reply to loading the folder, then one for each request; see tokenizer_probe.cpp."""
    lines = "".join(json.dumps(request) + "\n" for request in [{"load": str(folder)}, *requests])
    done = subprocess.run([program("tokenizer_probe")], input=lines.encode(), stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def results(folder, requests):
    every = replies(folder, requests)
    assert [reply["error"] for reply in every if "error" in reply] == []
    return [reply["result"] for reply in every[1:]]


def assert_same_as(reference, folder, texts):
    """Compares the ids of each text, and what they decode to, with those of a `tokenizers.Tokenizer`."""
    # Left to itself, the reference fails to skip a special token whose spelling the normalizer changes.
    specials = {i for i, token in reference.get_added_tokens_decoder().items() if token.special}
    cases = []
    for number, text in enumerate(texts):
        special, skip = number % 2 == 0, number % 4 < 2
        ids = reference.encode(text, add_special_tokens=special).ids
        cases.append(({"encode": text, "special": special}, ids))
        kept = [i for i in ids if not (skip and i in specials)]
        cases.append(({"decode": ids, "skip": skip}, reference.decode(kept, skip_special_tokens=skip)))
    for (request, expected), result in zip(cases, results(folder, [request for request, _ in cases]), strict=True):
        assert result == expected, ascii(request)[:1000]
