"""Which part of the package may know of what."""

import ast
import graphlib
import re

from tests.helpers import ROOT

PACKAGE = ROOT / "w2v_xla"
# A part imports only from the lines above its own.
LAYERS = [
    "chips errors lazy progress torch_private versions",
    "storage",
    "outputs retry",
    "config batch",
    "data model",
    "families",
    "objectives backends prepare",
    "checkpoint lm",
    "convert",
    "training",
    "check inference plan report",
    "api drafts",
    "__init__",
    "cli",
]
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text() for path in PACKAGE.rglob("*.py")
}


def imports(source):
    """The dotted name of all that it imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute, so that these tests see them."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def our_imports(source):
    """As keys of SOURCES."""
    for name in imports(source):
        top, *parts = name.split(".")
        if top == "w2v_xla":
            choices = (".".join(parts[:end] + last) for end in (len(parts), -1) for last in ([], ["__init__"]))
            yield next(choice for choice in choices if choice in SOURCES)


def part_of(module):
    if re.fullmatch(r"(objectives|families)\.\w+\.settings", module):  # They are read with the config.
        return "config"
    return module.partition(".")[0]


def test_imports_run_one_way():
    height = {part: place for place, layer in enumerate(LAYERS) for part in layer.split()}
    assert height.keys() == set(map(part_of, SOURCES))
    graph = {module: set(our_imports(source)) for module, source in SOURCES.items()}
    upward = [
        f"{module} imports {other}"
        for module, others in graph.items()
        for other in others
        if part_of(other) != part_of(module) and height[part_of(other)] >= height[part_of(module)]
    ]
    assert not upward
    graphlib.TopologicalSorter(graph).prepare()  # Raises on a cycle within a part.


def test_the_trainer_the_planner_and_the_report_know_no_objective():
    words = re.compile(r"contrastive|gumbel|temperature|perplexit|negatives|masked_frames|Wav2Vec2|pretraining", re.I)
    users = {name: source for name, source in SOURCES.items() if part_of(name) in ("training", "plan", "report")}
    assert users and not [(name, word) for name, source in users.items() for word in words.findall(source)]


def test_the_package_imports_no_test_tool():
    assert not [name for name, source in SOURCES.items() if {"unittest", "pytest"} & set(map(part_of, imports(source)))]


def test_only_its_backend_and_the_planner_import_torch_xla():
    users = {name for name, source in SOURCES.items() if "torch_xla" in map(part_of, imports(source))}
    assert "backends.xla.backend" in users
    assert not [name for name in users if not name.startswith(("backends.xla.", "backends.select", "plan."))]


def test_private_calls_are_kept_together():
    def names(source):
        attributes = (ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
        return [*attributes, *imports(source)]

    private = re.compile(r"(torch|torch_xla|torch_tpu|xm|xr|xs)(\.\w+)*\._[A-Za-z]")
    users = {name for name, source in SOURCES.items() if any(map(private.match, names(source)))}
    assert users == {"torch_private", "backends.xla.private", "backends.torch_tpu.private"}
