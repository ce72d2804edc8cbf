"""Word lists and patterns for parsing labels: special values, placeholders, higher taxa and attribute values."""

import re
from collections.abc import Collection
from typing import get_args

from vsfg_pipeline.config.words import Attribute
from vsfg_pipeline.utils.errors import VsfgError, format_suggestion

ATTRIBUTES: tuple[str, ...] = get_args(Attribute)

BLANK_WORDS = frozenset(
    ["blank", "blanks", "empty", "empties", "nothing", "none", "noanimal", "nobird", "falsetrigger", "misfire"]
)
BLANK_WORDS |= {"falsedetection", "falsepositive"}
UNKNOWN_WORDS = frozenset(
    ["unknown", "unknowns", "unk", "unid", "unidentified", "unidentifiable", "unsure", "uncertain"]
)
NON_WILDLIFE_CATEGORIES = {
    "human": "person",
    "humans": "person",
    "homosapiens": "person",
    "person": "person",
    "people": "person",
}
NON_WILDLIFE_CATEGORIES |= dict.fromkeys(["vehicle", "vehicles", "car", "truck", "pickuptruck"], "vehicle")

_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec"
_MONTH += "|january|february|march|april|june|july|august|september|october|november|december"
CAMERA_DIRECTORY_PATTERN = re.compile(r"(?i:dcim)|[1-9]\d\d(?:[A-Z\d_]{5}|[a-z\d]{5})")
DATE_PATTERN = re.compile(
    rf"(?<!\d)(?:19|20)\d\d[-_./ ]?[01]\d[-_./ ]?[0-3]\d|^[\W\d_]*(?:(?:{_MONTH})[\W\d_]*)?$", re.IGNORECASE
)
GENERIC_DIRECTORY_PATTERN = re.compile(
    r"(?:card|sd|sd card|cam(?:era)?|batch|station|site|trap|visit|burst|week|day|night"
    r"|new folder|untitled(?: folder)?"
    r"|images?|img|imgs|photos?|pictures?|videos?|clips?|raw|jpe?g|crops?|data|train|training|test|val|validation"
    r"|gallery|query|inbox|misc|sorted|unsorted|unlabell?ed|unclassified|unreviewed|to ?do|to sort|to check)"
    r"(?:[ -]?\(?\d+\)?| [a-z])?",
    re.IGNORECASE,
)
"""Matches directory names that organize photos without describing their content."""
HIGHER_TAXON_PATTERN = re.compile(
    r"\b(?:cf|aff|indet|hybrid|unknown|unidentified|unid|other)\b|[?/]|\w (?:or|x|\N{MULTIPLICATION SIGN}) \w"
    r"|\w[ -]spp?\b|\w species$|^\w+(?:idae|inae|iformes)$"
    r"|^(?:(?:small|large|big) )?(?:aves|birds?|animals?|animalia|mammals?|mammalia|rodents?|rodentia|reptiles?"
    r"|insects?|raptors?|passerines?|songbirds?|waders?|shorebirds?|waterfowl|others)$",
    re.IGNORECASE,
)
"""Matches names that are less specific than one species."""

# Known words show which of two similar names is misspelled, and that crake and crane are both valid.
_ANIMAL_NOUNS = """
albatross auk auklet avocet bittern blackbird bluebird booby bunting bustard buzzard cardinal catbird chat chickadee
coot cormorant cowbird crake crane creeper crow cuckoo curlew dipper diver dove duck eagle egret eider falcon finch
flicker flycatcher fulmar gannet godwit goldfinch goose grackle grebe grosbeak grouse guillemot gull harrier hawk heron
hummingbird ibis jaeger jay junco kestrel kingbird kingfisher kite kittiwake lapwing lark loon magpie mallard martin
meadowlark merganser mockingbird nighthawk nightjar nuthatch oriole osprey owl owlet parakeet parrot partridge pelican
petrel pheasant pigeon pipit plover puffin quail rail raven robin rook sandpiper shearwater shrike skua snipe sparrow
starling stilt stint stork swallow swan swift tanager teal tern thrasher thrush tit towhee vireo vulture wagtail warbler
waxwing woodpecker wren badger bear boar coyote deer fox hare marten moose mouse otter rabbit squirrel stoat weasel
"""
_NAME_MODIFIERS = """
black blue brown golden gray green grey olive orange purple red rufous rusty scarlet sooty white yellow
bank barn cliff field fish house marsh mountain pine prairie reed rock sand snow song tree willow wood
american arctic common eastern eurasian european great greater least lesser little northern southern western
backed barred bellied billed breasted capped cheeked collared crested crowned eared eyed faced footed fronted headed
hooded horned legged naped necked ringed rumped spotted striped tailed throated winged
"""
ANIMAL_NOUNS = frozenset(_ANIMAL_NOUNS.split())
NAME_MODIFIERS = frozenset(_NAME_MODIFIERS.split())
KNOWN_WORDS = ANIMAL_NOUNS | NAME_MODIFIERS

_ALIASES = {
    "sex": {"female": "f fem females ♀", "male": "m males ♂"},
    "age": {"adult": "a ad adults", "subadult": "subad subadults", "juvenile": "j juv juveniles"},
    "season": {"spring": "", "summer": "", "autumn": "fall", "winter": ""},
    "occlusion": {"none": "no false 0 clear", "partial": "partly some yes true 1", "heavy": "heavily mostly severe 2"},
}
_CANONICAL_VALUES = {
    attribute: {spelling: word for word, aliases in words.items() for spelling in (word, *aliases.split())}
    for attribute, words in _ALIASES.items()
}
_LIFE_STAGES = ("immature", "chick", "nestling", "fledgling", "duckling", "cub", "pup", "calf", "fawn", "yearling")
QUALIFIERS = {
    spelling: (attribute, value)
    for attribute in ("sex", "age")
    for spelling, value in _CANONICAL_VALUES[attribute].items()
    if len(spelling) > 1 or not spelling.isascii()
} | {stage + suffix: ("age", stage) for stage in _LIFE_STAGES for suffix in ("", "s")}
"""The (attribute, value) of each word that qualifies a species name, as in "Mallard female"."""
QUALIFIERS["imm"] = QUALIFIERS["immature"]
_ENUMERATED_ATTRIBUTES = ("sex", "occlusion")
_UNKNOWN_VALUES = {"", "u", "both", "mixed", "mf", *UNKNOWN_WORDS}


def parse_attribute(attribute: str, text: str) -> str | None:
    """Return the canonical form of a value such as `F` or `Juv.`, or None if `text` means unknown."""
    text = " ".join(text.split())
    if attribute == "individual":
        return None if text.casefold() in UNKNOWN_WORDS else text or None
    key = re.sub(r"[-./? ]", "", text.casefold())
    if key in _UNKNOWN_VALUES:
        return None
    if attribute in _ENUMERATED_ATTRIBUTES and key not in _CANONICAL_VALUES[attribute]:
        raise VsfgError(
            f"{text!r} is not a known {attribute}. {format_suggestion(text.casefold(), _ALIASES[attribute])}"
        )
    return _CANONICAL_VALUES.get(attribute, {}).get(key, text if attribute == "subspecies" else text.casefold())


def list_attribute_values(attribute: str) -> list[str]:
    return list(_ALIASES.get(attribute, ()))


def parse_part_name(name: str, parts: Collection[str]) -> tuple[str, bool]:
    """Return the part that an annotation such as `right eye` or `beak` denotes, and whether it is on the right side."""
    part = re.sub(r"^(?:left|right)[ _-]", "", name.lower())
    return part if part in parts else part.replace("beak", "bill"), part != name.lower() and name[0] in "rR"


def parse_attribute_words(text: str) -> dict[str, str]:
    """Return the sex and age in `text`, such as `adult male`, or {} if `text` contains any other word."""
    words = re.split(r"[\W_]+", text.casefold().strip())
    attributes = {
        name: _CANONICAL_VALUES[name][word]
        for word in words
        for name in ("sex", "age")
        if word in _CANONICAL_VALUES[name]
    }
    return attributes if len(attributes) == len(words) and min(map(len, words)) > 1 else {}
