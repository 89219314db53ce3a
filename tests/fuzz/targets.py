from tests.fuzz.replies import aws_events, calls, codings, events, metering
from tests.fuzz.slicing import slicing

TARGETS = {
    target.__name__: target for target in (slicing, events, aws_events, codings, metering, calls)
}
