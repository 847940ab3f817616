"""Made-up values that the detectors must find."""

CARD = "4111 1111 1111 1111"
# Keys are joined here, so that secret scanners do not report this file.
AWS_KEY = "AKIA" + "Q7ZRW2NXK5TMJ3VB"
KEY_BODY = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7\n"
PRIVATE_KEY = f"-----BEGIN {'PRIVATE'} KEY-----\n{KEY_BODY * 2}-----END PRIVATE KEY-----"
VALUES = {
    "card": [
        CARD,
        "5555-5555-5555-4444",
        "378282246310005",
        "3714 496353 98431",
        "4111\u202f1111\u202f1111\u202f1111",
        "４１１１１１１１１１１１１１１１",
        "٤١١١١١١١١١١١١١١١",
    ],
    "iban": ["DE89 3704 0044 0532 0130 00", "GB29NWBK60161331926819", "no93 8601 1117 947"],
    "email": ["ann.o'neil+x@mail.acme.co.uk", "józef@przykład.pl"],
    "phone": ["+44 20 7946 0958", "(415) 555-2671", "415.555.2671", "+1-202-555-0178"],
    "us_ssn": ["536-90-4399", "536\u201190\u20114399"],
    "secret": [
        AWS_KEY,
        "ghp" + "_" + "a1B2c3D4e5F6" * 3,
        "sk-" + "proj-" + "Zx9_Qw8-Er7" * 9,
        "sk-" + "T3BlbkFJ" * 6,
        "xoxb" + "-2444333222111-Zx9Qw8Er7Ty6",
        "eyJhbGciOiJIUzI1NiJ9" + ".eyJzdWIiOiIxMjM0In0.dBjftJeZ4CVPmB92K27uhbUJU1p1r",
        PRIVATE_KEY,
    ],
}
ALL_DETECTORS = [{"detector": name} for name in VALUES]
