"""A caption's words as the COCO evaluator sees them: Penn Treebank tokens, lower case, without punctuation.

The conventions are those of Stanford CoreNLP 3.4.1, which the evaluator runs. That leaves a Chinese clause
as one word, so scripts that are written without spaces go by character here.
"""

import unicodedata
from functools import lru_cache

import regex

_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
UNSPACED = regex.compile("[" + "".join(rf"\p{{{script}}}" for script in _UNSPACED_SCRIPTS) + r"]\p{M}*")

_SPELLED_OUT = {"&amp;": "&", "&quot;": '"', "&apos;": "'", "&lt;": "<", "&gt;": ">", "&nbsp;": " "}
_ENTITY = regex.compile("|".join(_SPELLED_OUT))
_IN_ASCII = str.maketrans(
    {"’": "'", "‘": "`", "\N{SOFT HYPHEN}": "", "€": " $ ", "£": " # ", "¢": " cents "}
    | {"¼": " 1/4 ", "½": " 1/2 ", "¾": " 3/4 ", "⅓": " 1/3 ", "⅔": " 2/3 "}
)
# Other scripts' punctuation, and what the evaluator cannot read: emoji and invisible characters.
_IGNORED = regex.compile(r"(?V1)[[\p{P}\p{C}～\ufe0f[\p{S}&&[\U00010000-\U0010ffff]]]--[!-~]]")

# These keep their full stop. The second kind are also plain words, and so need their capital.
_ABBREVIATIONS = """
    jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri ala ariz calif colo conn
    ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn tenn va vt wis wisc wyo inc co cos
    corp pty pte ltd plc rt bancorp bhd assn univ intl sys tel est ext sq jr sr bros ph.d ed.d blvd rd esq etc
    al seq bldg mr mrs ms dr drs prof profs sen sens rep reps atty attys lt col gen messrs gov govs adm rev
    maj sgt cpl pvt capt st ste ave pres lieut hon brig cmdr comdr pfc spc supt supts det mt ft adj adv asst
    assoc ens insp mlle mme msgr sfc invt elec natl mfg mtg dept vs alex wm jos cie cf treas
"""
_CAPITALISED = "Az Ark Del Ill La Mass Miss Ore Pa Tex Wash"
# These keep it only before a number.
_COUNTING = regex.compile(r"(?i)\b(?:ca|figs?|prop|nos?|art|pp|op)\.(?=\s?\d)")
_SENTENCE_OPENERS = """
    A About According Additionally After An As At But Earlier He Her Here However If In It Last Many More Mr.
    Ms. Now Once One Other Our She Since So Some Such That The Their Then There These They This We What When
    While Yet You
"""


def _any_of(words: str) -> str:
    return "(?:" + "|".join(map(regex.escape, words.split())) + ")"


# "John F. Kennedy" has an initial, but "the letter F." ends a sentence.
_LAST_LETTER = regex.compile(rf"(?<=(?<![\w.'-])[A-Za-z])\.(?=\s*$|\s+{_any_of(_SENTENCE_OPENERS)}\s)")

_WORD = r"\p{L}[\p{L}\p{M}\d]*(?:[.!?]\p{L}[\p{L}\p{M}\d]*)*"
_PART = r"(?:[dDoOlL]['`][\p{L}\d])?[\p{L}\d]+"
_COMPOUND = rf"{_PART}(?:[-_]{_PART})*"
_SLASHED_PART = r"[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
_CLITIC = r"'(?i:[msd]|re|ve|ll)"
_INITIALS = r"[A-Za-z](?:\.[A-Za-z])*\."
_NUMBER = r"(?:\d*(?:[.:,]\d+)+|\d+)"
# The longest match wins, and of equals the first. Where a rule has a group, that is the token, and the rest
# of the match is read again.
_RULES = [
    regex.compile(rule)
    for rule in (
        r"(?i)(?|(can)not|(gon|wan)na|(got)ta|(lem|gim)me|('t)(?:is|was))",
        rf"({_WORD}){_CLITIC}",  # man 's
        r"([A-Za-z]*[A-MO-Za-mo-z])(?i:n['`]t)",  # is n't
        _WORD,  # Also a run-on such as "sleeps.he".
        r"(?i)'n'?|[ldj]'|(?:dunkin|somethin|ol)'|'em|'[2-9]0s|'till?|'cause|c'mon|s'mores|li'l|e'er|ev'ry",
        r"[A-HJ-XZn]['`]\p{L}{2,}|\p{L}+[aeiouyAEIOUY]['`][aeiouA-Z]\p{L}*",  # M'Baku, ma'am
        r"(?i:(y')\p{L})",
        r"(?i)https?://[^\"<>|()]+[^\"<>|.!?(){},-]",
        r"[A-Za-z0-9][\w.+-]{0,63}@[\w-]+(?:\.[\w-]+)*|@[A-Za-z_]\w*|#\p{L}+",
        rf"({_CLITIC})(?:[^A-Za-z]|$)",
        r"(?i)n['`]t",
        rf"[-+]?{_NUMBER}",
        r"'\d\d$|[A-Z]*\$|(?i:c\+\+|[cf]#)",
        rf"(?:(?i:{_any_of(_ABBREVIATIONS)})|{_any_of(_CAPITALISED)})\.",
        _INITIALS,
        rf"((?:{_WORD}|{_COMPOUND})\.)[,;:]",  # No sentence ends before a comma.
        rf"[A-Za-z0-9][A-Za-z0-9.,]{{0,63}}(?:-(?:[A-Za-z]\.{_INITIALS}|[A-Za-z0-9]+))+",  # 3.5-inch
        _COMPOUND,
        rf"{_SLASHED_PART}(?:/{_SLASHED_PART}){{1,2}}",  # and/or
        r"(?:\d{1,4}-)?\d{1,4}/\d{1,4}",
        r"[A-Z]+(?:[+&][A-Z]+)+",  # AT&T
        r"</?[A-Za-z][\w:.-]{0,63}>",  # <unk>
        r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])(?:[^A-Za-z0-9]|$)",  # :-)
        r"\.{3,}|-+|[?!]+|\*+|_+|#+|@+|<<|>>|''|.",
    )
]
_PUNCTUATION = regex.compile(r"['`\"?!,:;]|''|\.+|-{1,4}")
# The evaluator means to drop these too, but looks for them in capitals.
_ROUND_BRACKETS = str.maketrans({"(": "-lrb-", ")": "-rrb-"})
_OTHER_BRACKETS = {"[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_KEPT_STOP = "\0"


def tokenise(text: str) -> list[str]:
    if "&" in text:
        text = _ENTITY.sub(lambda entity: _SPELLED_OUT[entity[0]], text)
    if not (text.isascii() and text.isprintable()):
        text = _IGNORED.sub(" ", unicodedata.normalize("NFC", text).translate(_IN_ASCII))
        text = UNSPACED.sub(r" \g<0> ", text)
    if "." in text:
        text = _COUNTING.sub(rf"\g<0>{_KEPT_STOP} ", _LAST_LETTER.sub("", text))
    return [word for chunk in text.split() for word in _words_of(chunk)]


@lru_cache(maxsize=2**17)
def _words_of(chunk: str) -> tuple[str, ...]:
    """The words of a stretch of text that has no spaces."""
    if chunk.endswith(_KEPT_STOP):
        *before, last = _words_of(chunk[:-2])
        return (*before, f"{last}.")
    words, start = [], 0
    while start < len(chunk):
        matches = (match for rule in _RULES if (match := rule.match(chunk, start)))
        token = (longest := max(matches, key=regex.Match.end))[longest.lastindex or 0]
        start += len(token)
        if not _PUNCTUATION.fullmatch(token):
            words.append(_OTHER_BRACKETS.get(token) or token.lower().translate(_ROUND_BRACKETS))
    return tuple(words)
