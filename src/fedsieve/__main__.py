"""`python -m fedsieve` is the `fedsieve` command."""

from fedsieve.cli import app

if __name__ == "__main__":
    app(prog_name="fedsieve")
