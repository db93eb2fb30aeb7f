"""A task of a few lines, to test the artifact rules apart from any real one. Its units are files."""

from dataclasses import dataclass, field
from pathlib import Path

from prep.core.settings import Role, key, positive, text
from prep.engine.build import produce
from prep.engine.job import Job, Layout, Target
from prep.engine.lineage import Revisions
from prep.engine.phases import Map, Outcome, Plan, Unit
from prep.stores.files import Input


@dataclass(frozen=True)
class Settings:
    word: str = key("a", text, "")
    count: int = key(3, positive, "", Role.SELECTION)


@dataclass
class Toy:
    made: list = field(default_factory=list)
    before_each: object = lambda name: None
    corrections: tuple = ()

    def run(self, out="out", force=False, rank=0, world=1, name="toy", source="source", target=(), **keys):
        settings = Settings(**keys)
        names = [f"{number}.txt" for number in range(settings.count)]

        def build(stage, wanted):
            for each in wanted:
                if not stage.finished(each):
                    self.before_each(each)
                    file = stage.create(each)
                    file.write(f"{settings.word} {each} ".encode() + Path(source).read_bytes())
                    file.write(b"!" * len(self.corrections))
                    stage.keep(file)
                    self.made.append(each)

        def finish(stages):
            wanted = list(dict.fromkeys(names + (stages[0].recorded() if stages[0].target.additive else [])))
            build(stages[0], wanted)
            return [Outcome([stages[0].finished(each) for each in wanted], {})]

        units = Map(
            lambda: (Unit(each, each, [each]) for each in names), lambda stage, each: build(stage, [each])
        )
        job = Job(
            "toy",
            Path(out).absolute(),
            force=force,
            layout=Layout(rank, world),
            revisions=Revisions(self.corrections),
        )
        return produce(
            job,
            Plan(
                [Target(name, settings, [Input.of_file(source)], names, **dict(target))], finish, units=units
            ),
        )
