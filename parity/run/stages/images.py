"""The stage `images`."""

from parity.run.stages.session import Session, StageOutcome
from parity.store.records.judgement import Stage


def check_images(session: Session) -> StageOutcome:
    return StageOutcome(Stage("not-applicable", "the model takes no images"))
