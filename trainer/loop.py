"""A run, from top to bottom."""

import logging
from pathlib import Path

from trainer.checkpoint.base_model import BaseModel
from trainer.checkpoint.state import HostSnapshot
from trainer.config import Config
from trainer.data import Corpus, Steps, load_corpus
from trainer.distributed.job import Job, Stop
from trainer.export.reference_model import has_reference_model, keep_reference_model, kept_reference_model
from trainer.metrics import Tracker
from trainer.model.embeddings import settle_embeddings
from trainer.training.assembly import StartedLearner
from trainer.training.divergence import Divergence
from trainer.training.inheritance import run_heritage, with_heritage
from trainer.training.meters import profiled
from trainer.training.reference import build_task
from trainer.training.run_folder import RunFolder
from trainer.training.saver import Saver
from trainer.training.step import Run, evaluate, workload

log = logging.getLogger(__name__)


def train(config: Config, job: Job) -> bool:
    """Start or resume the run. Returns whether it is finished; if not, the same call carries on."""
    # No process group exists until the learner does, so however long these take, no collective can time out.
    heritage = job.share("heritage", {} if job.rank else run_heritage(config))
    config = with_heritage(config, heritage)
    with RunFolder(config, job, heritage) as folder:
        corpus = load_corpus(config)
        steps = Steps(corpus, config)
        folder.check_data(corpus.fingerprint, steps.total)
        base = BaseModel.of(config, job)
        folder.check_base(base)
        folder.check_start()
        if folder.finished:
            log.info("This run is finished already. Its result is %s.", folder.final)
            return True

        host_copy = _build_learner(config, job, folder, base, corpus, steps)
        learner = host_copy.learner
        stop = Stop(job, learner.world)
        job.has_work_to_save = True  # a reference is scored here, and kept as far as it got
        task = build_task(learner, corpus, steps, folder.reference, stop.agreed)
        if task is None:
            log.info("Stopped, because %s. The same command carries on.", stop.reason)
            return False
        job.has_work_to_save = False
        resumed = folder.resume(learner)

        run, first = Run(task, task.stored_steps(steps), corpus, steps), resumed.step if resumed else 0
        with (
            Tracker(config, run.info(), resumed.state if resumed else None) as tracker,
            Saver(host_copy, folder, tracker, first) as saver,
        ):
            step = _take_steps(run, first, job, stop, tracker, saver)
            if not stop.reason:
                Divergence(learner, job).check_result(steps.records(step), step, tracker.totals.last_eval_step == step)
            saver.save(step)
            saver.wait()
            if stop.reason:
                log.info("Stopped at step %d, because %s. The same command carries on.", step, stop.reason)
                return False
            job.has_work_to_save = False
            saver.export_final()
        folder.mark_finished(step)
        log.info("Finished at step %d%s. The result is %s.", step, _early(tracker), folder.final)
        return True


def _build_learner(
    config: Config, job: Job, folder: RunFolder, base: BaseModel, corpus: Corpus, steps: Steps
) -> HostSnapshot:
    """A learner with the weights that the run began with, as far as it still needs them, and its host copy."""
    if trained := folder.trained_adapter:
        config.adapter = trained
    else:
        settle_embeddings(config, Path(base.folder), corpus.serving.stop_token_ids, corpus.train)
    start = config.train.init_from if config.train.init_from and folder.needs_start(corpus, steps) else None
    kept = kept_reference_model(folder.path, folder.about) if start and trained else None
    check = None if kept else lambda opened: folder.check_start(opened.identities)
    learner = StartedLearner(config, base, job, workload(corpus, steps), kept or start, None, bool(trained), check)
    log.info("\n".join(corpus.describe() + learner.describe()))
    host_copy = HostSnapshot(learner, base, corpus.serving)
    if start and not kept and has_reference_model(folder.about):
        keep_reference_model(host_copy, folder.path, folder.about["start"])
    return host_copy


def _take_steps(run: Run, step: int, job: Job, stop: Stop, tracker: Tracker, saver: Saver) -> int:
    """Go on from `step` until the end, an early stop or an agreed one. Returns the last step that was taken."""
    config, total = run.learner.config, run.steps.total
    divergence = Divergence(run.learner, job)
    while True:
        due = step % (config.eval.every_steps or total) == 0 or step == total
        if due and len(run.corpus.eval) and tracker.totals.last_eval_step != step:
            evaluation = evaluate(run.task, run.corpus, step, stop.agreed)
            if evaluation is None:
                return step  # the job that resumes evaluates this step
            divergence.check_evaluation(evaluation, run.corpus.eval)
            tracker.evaluation(evaluation)
        if step == total or tracker.should_stop:
            return step
        saver.save_if_due(step)
        stop.save_seconds = saver.seconds
        if stop.agreed():
            return step

        step += 1
        with profiled(config, step, run.learner.world.device):
            record = run.step(step)
        job.has_work_to_save = True
        tracker.step(record)
        if tracker.totals.skipped_in_a_row >= config.train.max_skipped_steps:
            what = f"The loss or gradient was not finite in {tracker.totals.skipped_in_a_row} steps in a row."
            divergence.fail(what, run.steps.records(step), record.rows)


def _early(tracker: Tracker) -> str:
    return f", early: the evaluation loss was lowest at step {tracker.totals.best_step}" if tracker.should_stop else ""
