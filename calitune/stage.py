"""How a user's project runs a stage: python -m calitune.stage NAME, also under torchrun."""

import sys

from calitune.core.errors import CalituneError, plain_errors
from calitune.core.startup import begin_process

if __name__ == "__main__":
    begin_process()
    with plain_errors():
        from calitune.pipeline.stage import main_of, run_stage, stage_names
        from calitune.project.pin import check_pin

        check_pin()
        if len(sys.argv) != 2 or sys.argv[1] not in stage_names():
            raise CalituneError(f"name one stage: {', '.join(stage_names())}.")
        run_stage(main_of(sys.argv[1]))
