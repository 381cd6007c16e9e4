"""`fedsieve list`."""

from fedsieve.cli import terminal


def listing() -> None:
    """Show the defences, attacks, triggers, models, data sets and suites."""
    from fedsieve.simulation import catalog
    from fedsieve.simulation.bench import suite

    catalogs = {
        "Defences": catalog.DEFENSES,
        "Attack methods": catalog.METHODS,
        "Triggers": catalog.TRIGGERS,
        "Models": catalog.MODELS,
        "Studies": catalog.STUDIES,
    }
    sections = {title: {name: entry[1] for name, entry in kind.entries.items()} for title, kind in catalogs.items()}
    sections["Data sets"] = {
        catalog.EMBEDDED: "14,000 images of Fashion-MNIST, in the package.",
        **{name: named.summary for name, named in catalog.DATA_SETS.items()},
        "PATH": "Your own .npz, CSV or Parquet file, or image folder.",
    }
    sections["Suites"] = {name: suite.read(path).summary for name, path in suite.BUILT_IN.items()}
    for title, entries in sections.items():
        terminal.show([[title, ""], *map(list, entries.items())], names=2)
