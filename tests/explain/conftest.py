import pytest

from testkit import planted
from testkit.models import save_tiny
from testkit.project import Project
from tests.support.team import ROW, Team


class Bench(Team):
    """The row `tiny` with the built-in cases, and the target `mine`, in which a fault can be planted."""

    def plant(self, fault=None, dtype="float32", **settings):
        command = planted.command(self.model, dtype, fault)
        self.set_target(ROW, "mine", engine="command", dtype=dtype, command=command, **settings)
        return self.run(target="mine")

    def explain(self, *flags, target="mine"):
        return self.parity("explain", ROW, "--target", target, "--json", *flags, expect=0).json

    def first_cause(self, *flags, **options):
        return self.explain(*flags, **options)["causes"][0]


@pytest.fixture(scope="session")
def bench_template(tmp_path_factory, keys):
    top = tmp_path_factory.mktemp("bench")
    model = save_tiny(top / "model", num_hidden_layers=3, initializer_range=0.1, rms_norm_eps=1e-5)
    team = Team(Project.new(top / "project").root, keys)
    team.parity("add", ROW, "--model", model, "--tokens", 16, expect=0)
    team.add_signer("owner")
    team.add_signer("reviewer")
    team.commit("Add a row")
    return team, model


@pytest.fixture
def bench(bench_template, tmp_path):
    template, model = bench_template
    bench = Bench(template.copy(tmp_path / "bench").root, template.keys)
    bench.model = model
    return bench
