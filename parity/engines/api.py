"""Where each name that `parity.engines` exports is defined."""

# ruff: noqa: F401
from parity.engines.base import Engine, EngineSettings, Job
from parity.engines.evidence import Evidence
from parity.engines.program import weights_folder
from parity.engines.replies import output_of, parse_reply
from parity.engines.servers.engine import ServerEngine, ServerSettings, check_prompt_length
from parity.engines.servers.served import Served
from parity.errors import BadInput, CannotRun, EngineFailure, ParityError
from parity.store.records.golden import Expected
from parity.store.records.judgement import Problem
from parity.store.records.receipt import Identity
from parity.store.records.trace import Output, Request
