"""The values of `format`, as regexes that match a whole string. Each may be narrower than its format."""

_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURS}|{_FOURS}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?([Zz]|[+-]{_MINUTE})"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,38}[A-Za-z0-9])?"
_EMAIL = rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@({_LABEL}\.){{1,4}}[A-Za-z]{{2,20}}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9A-Fa-f]"
_GROUPS = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?"
_IPV6 = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_GROUPS}::{_GROUPS})"
_PATH = f"([A-Za-z0-9._~!$&'()*+,;=@/-]|%{_HEX}{{2}})*"
_QUERY = rf"(\?(:|\?|{_PATH})*)?(#(:|\?|{_PATH})*)?"
_URI = rf"[a-z][a-z0-9+.-]*://{_LABEL}(\.{_LABEL})*(:\d{{1,4}})?(/(:|{_PATH})*)?{_QUERY}"
_POINTER = "(/([^~/]|~[01])*)*"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(last_two: str) -> str:
    digit = f"[A-Za-z0-9{last_two}]"
    return f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"


# llguidance knows these itself, in JSON. Its dates have a year 0 and a February 29 in every year, and its
# times a second 60 in every minute, so those three get the regex as well.
BUILT_IN = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(\d+W|{_CLOCK}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?)",
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,5}}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(),
}
TOO_LOOSE = ("date", "time", "date-time")
_INTERFACES = rf"{_IPV4}/(3[0-2]|[12]?\d)", rf"{_IPV6}/(12[0-8]|1[01]\d|[1-9]?\d)"
# A network's address has no bits beyond its prefix.
_NETWORKS = (
    rf"{_OCTET}\.(0\.0\.0/8|{_OCTET}\.(0\.0/16|{_OCTET}\.(0/24|{_OCTET}/32)))",
    f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}(:{_HEX}{{1,4}}(::/48|:{_HEX}{{1,4}}::/64)|::/32)|::/16)",
)
# The standard's other formats, and those that pydantic and OpenAPI write.
OTHERS = {
    **dict.fromkeys(["iri", "url", "multi-host-uri"], _URI),
    **dict.fromkeys(["uri-reference", "iri-reference"], f"{_URI}|{_PATH}{_QUERY}"),
    "uri-template": rf"([A-Za-z0-9._~!$&()*+,;=@/:?#-]|%{_HEX}{{2}}|\{{[+#./;?&]?[A-Za-z0-9_]+\}})*",
    "idn-email": _EMAIL,
    "idn-hostname": BUILT_IN["hostname"],
    "name-email": f"{_EMAIL}|[A-Za-z]+( [A-Za-z]+)* <{_EMAIL}>",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    **{f"uuid{version}": _uuid(str(version), "[89ABab]") for version in range(1, 9)},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict(zip(["ipv4interface", "ipv6interface"], _INTERFACES, strict=True)),
    **dict(zip(["ipv4network", "ipv6network"], _NETWORKS, strict=True)),
    "ipvanyinterface": "|".join(_INTERFACES),
    "ipvanynetwork": "|".join(_NETWORKS),
    **dict.fromkeys(["base64", "byte"], _base64("+/")),
    "base64url": _base64("_-"),
}
# No regex describes these. Any format not named in this file is only a note, as the standard has it.
IRREGULAR = ("regex", "json-string")
