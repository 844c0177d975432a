"""`python -m tests.fuzz TARGET [--seconds N]` fuzzes one parser. It needs `pip install atheris`.

A target is a module here with `check(data)` and `SEEDS`. Add what a run finds to its seeds, which
`make test` replays.
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

TARGETS = sorted(
    p.stem for p in Path(__file__).parent.glob("[a-z]*.py") if "\nSEEDS" in p.read_text()
)


def main():
    import atheris

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    args = parser.parse_args()
    with atheris.instrument_imports(include=["pdrouter"]):
        target = importlib.import_module(f"tests.fuzz.{args.target}")
    folder = Path(tempfile.mkdtemp(prefix=f"fuzz-{args.target}-"))
    corpus = folder / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [f"-max_total_time={args.seconds}", "-max_len=4096", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], target.check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
