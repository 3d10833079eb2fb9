"""What the service takes. docs/serving.md states each of these."""

BODY_BYTES = 32 << 20
BODY_SECONDS = 60  # to arrive
VALUES = 100_000  # in a JSON body. Parsed, each takes many times its bytes.
PIXELS = 64_000_000  # of all the photos of a request
CHARACTERS = 10_000  # of each text
NAMES = 100  # labels, choices, fields, tags or required words
RESULTS, RERANKED = 1000, 200
WAITING_REQUESTS = 256
WAITING_BYTES = 512 << 20
