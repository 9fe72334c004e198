# What each key means, by table of keys.md. After a change here or in the schema, run `python docs/keys.py`.
Top level:
  precision: If not given, a CPU without bf16 instructions uses `fp32`, and a resumed run keeps its own.
  compile: '`torch.compile` the blocks. `auto`: always when training on a GPU (needs `g++`), else only for long jobs.'
model:
  path: Hub id or folder, with safetensors weights. Required, unless `train.init_from` supplies it.
  revision: A hub model's branch, tag or commit.
  overrides: Changes to the model's `config.json`, such as YaRN's `rope_parameters`.
kernels:
  attention: '`auto` takes the first fast kernel that passes the start-up check on every rank.'
  delta: The same for Gated DeltaNet.
adapter:
  name: '`qlora` is LoRA on a 4-bit (NF4) base; `none` is a full fine-tune.'
  rank: LoRA's rank.
  alpha: The update is scaled by alpha / rank.
  dropout: Dropout on the adapter's input. Off under DPO.
  targets: 'Endings of layer names, such as `[q_proj,v_proj]`. Unset: every linear layer of the text decoder.'
  embeddings: '`all` also trains the embeddings and the head; `auto`, only the rows of added and untrained tokens.'
  token_ids: Tokens whose rows of the embeddings and the head are trained.
  reset_ids: Trained tokens whose input embeddings are reinitialized. A run adds those that are zero in the base.
data:
  path: 'Training data: a file, folder, glob or hub id, or a list of sources to mix.'
  subset: The data set's configuration name.
  split: 'Unset: `train`, or the only split.'
  revision: A hub data set's branch, tag or commit.
  limit: Take only the first N rows, and download only the files that hold them.
  eval_path: Evaluation data, in the same forms. If it equals `data.path`, it has the same subset and revision.
  eval_split: 'A split of `data.eval_path`, else of `data.path`. Unset: the former''s `validation`, `test` or only split.'
  eval_fraction: The share of records to hold out if neither of those is set. It takes whole prompts, whatever the seed.
  max_length: The longest sample, in tokens. Longer turns are dropped, never truncated; plain text is split.
  max_dropped_fraction: The run stops if a source would lose more than this share of its targets to `data.max_length`.
  skip_bad_rows: Leave bad rows out instead of stopping.
  train_on: Train every assistant turn, only the last one, or every token.
  thinking: 'The template''s thinking switch. `auto`: on exactly for turns with reasoning.'
  shuffle: Reshuffle each epoch, from `train.seed`; `false` keeps file order.
  group_by_prompt: Keep records with the same prompt in the same step, so that rollouts share it.
  renderer: '`role_colon` writes `User: ...` and `Assistant: ...`, for base models with no chat template.'
  chat_template: 'A Jinja file, or JSON with a `chat_template`. Unset: the tokenizer''s template, else the processor''s.'
  template_args: Variables for the template, as in `+data.template_args.reasoning_effort=high`.
  add_tokens: New tokens, such as `["<plan>"]`. They take the embeddings' spare rows, and go into the export.
  date: 'YYYY-MM-DD, for templates that print the date. Unset: the run''s first day.'
  legacy_reading: Read rows as version 0.1.0 did. A run from that version sets it on resuming, to keep its tokens.
data.columns:
  messages: 'The conversation. Unset: `messages`, `conversations`, `conversation`.'
  tools: 'Tool definitions. Unset: `tools`, `functions`.'
  system: 'The system prompt. Unset: `system`, `system_prompt`.'
  history: 'Alpaca''s earlier turns. Unset: `history`.'
  prompt: 'The user''s message. Unset: `prompt`, `instruction`, `question`, `problem`, `query`.'
  input: 'Text added to the prompt after a blank line. Unset: `input`, `context`.'
  reasoning: 'Beside a conversation, read only if named. Unset: `reasoning`, `reasoning_content`, `thinking`.'
  completion: 'Beside a conversation, read only if named. Unset: `completion`, `output`, `response`, `answer`, `solution`.'
  chosen: 'A pair''s preferred answer. Unset: `chosen`, `preferred_output`.'
  rejected: 'A pair''s other answer. Unset: `rejected`, `non_preferred_output`.'
  text: 'Plain text. Unset: `text`.'
  input_ids: 'Token ids. Unset: `input_ids`.'
  labels: 'Unshifted labels, with -100 where a token is not trained. Unset: `labels`.'
  ignore: 'What to leave out on purpose: columns, `message.FIELD` and `chat_template_kwargs.ARGUMENT`.'
packing:
  name: '`tree` computes shared prefixes once; `flat` packs without sharing; `none` runs one sample at a time.'
  tokens: Distinct tokens in a micro-batch. A longer sample runs alone.
parallel:
  name: 'The engine: `fsdp` and `hsdp` use FSDP2, and the `zero` stages DeepSpeed.'
  shard_size: 'Ranks that share one copy of the model under `hsdp`. Unset: a node''s ranks.'
  offload: Keep the optimizer state, or also weights and gradients, in host memory. Never turned on automatically.
  recompute: 'Activation checkpointing: how many blocks, from the first. `auto` decides for each micro-batch.'
  offload_activations: Keep the recomputed blocks' inputs in host memory.
  timeout_minutes: How long a collective may wait, or a save or an export may make no progress.
optim:
  name: '`adamw8bit` stores each of AdamW''s moments in one byte.'
  lr: Peak learning rate. If not given, it is 1e-5 with `adapter=none`, and 5e-6 with `objective=dpo`.
  betas: AdamW's betas.
  eps: AdamW's epsilon.
  weight_decay: Decoupled weight decay. Biases and norms do not decay.
  warmup_steps: Steps of linear warmup from 0, as in Transformers.
  schedule: '`cosine` and `linear` decay to 0; `wsd` holds the peak, then decays linearly.'
  decay_fraction: The share of the steps in which `wsd` decays.
  max_grad_norm: Gradient clipping threshold; `null` turns clipping off.
objective:
  name: 'The loss: `sft` is cross-entropy on the targets, and `dpo` trains on preference pairs.'
  beta: DPO's beta.
train:
  batch_size: Records (chats, pairs or documents) in an optimizer step, over all ranks.
  epochs: Passes over the data.
  max_steps: The run's length, however many epochs that takes. Replaces `train.epochs`.
  seed: Seeds the data order, the adapter's initialization and dropout.
  init_from: 'Start a new run from these weights: a run''s folder, a checkpoint, or a PEFT adapter''s folder or hub id.'
  extend: Let an existing run continue with another length or early-stopping rule.
  max_skipped_steps: A step with a non-finite gradient is skipped; this many in a row fail the run.
eval:
  every_steps: Steps between evaluations. Held-out data is also evaluated at step 0 and at the end.
  patience: Stop early after this many evaluations in a row without an improvement.
  threshold: An improvement must beat the best evaluation loss by more than this.
checkpoint:
  every_steps: Save at every multiple of this step.
  every_minutes: Save this long after the last save; `null` turns it off.
  keep: How many of the newest checkpoints stay. The one with the lowest evaluation loss stays too.
  snapshots: Fractions of the run, such as `[0.25,0.5]`, at which to export `snapshot-<step>/`.
run:
  name: 'Unset: the experiment''s name, else the model''s, else the source''s and the objective''s, as in `sft-dpo`.'
  dir: 'The run''s folder; a run that is already there is resumed. Unset: `outputs/<run.name>`.'
cache:
  dir: 'Holds tokenized data, pinned hub commits and memory trials. Unset: `$HF_HOME/espalier`.'
wandb:
  mode: 'Unset: follows `WANDB_MODE` and `wandb offline` if there is a project, and is `disabled` otherwise.'
  project: Setting it turns wandb on. With only `wandb.mode` set, the project is `espalier`.
  entity: 'The team or user. Unset: your wandb default.'
  timeout_seconds: How long to try to reach wandb at the start, and to upload at the end.
profile:
  steps: Steps to trace with `torch.profiler`, such as `[5,6]`.
  ranks: The ranks that are traced.
plan:
  gpu: A known card, a memory size such as `48GB` (read as GiB), or `cpu` for this machine.
  gpus: Ranks, over all nodes.
  gpus_per_node: Decides `hsdp`'s groups and a node's host memory.
  host_memory: 'A node''s, such as `512GB`. Unset: `slurm.memory`, else 3.2 times the card (at most 250 GiB) for each GPU.'
slurm:
  account: sbatch's `--account`.
  partition: sbatch's `--partition`.
  qos: sbatch's `--qos`.
  time: 'The time limit: `"HOURS:MM:SS"` or `"DAYS-HH:MM:SS"`, with the quotes in YAML.'
  nodes: Nodes to ask for.
  gpus_per_node: GPUs on each node. 0 asks for none, as when `slurm.options` holds a `--gres`.
  gpu_type: The cluster's name for the GPU, such as `h100`.
  cpus_per_gpu: CPU cores for each GPU.
  memory: 'For each node, such as `500G`; `0` is all of it, and `default` the cluster''s default. Unset: as planned.'
  options: More sbatch options, each `--NAME` or `--NAME=VALUE`. They take precedence over the keys above.
  setup: Bash lines run on the first node before `srun`. All ranks get their exports; a failing line fails the job.
  srun_options: More srun options.
  python: 'The command that starts Python on each node, such as a container''s. Unset: the job''s own Python.'
  requeue: Requeue a job that is pre-empted or out of time; `false` submits a chain of new jobs instead.
  max_chained_jobs: The longest chain, counting its first job.
  max_stalled_starts: How many starts in a row may end with no newer checkpoint, and no more of DPO's reference scored.
  margin_seconds: Spare time before the time limit, on top of the measured time of a step and two saves.
Entries of data.path:
  path: A file, folder, glob or hub id.
  name: 'Its name in logs and metrics. Unset: the file''s.'
  weight: How often each record is used in an epoch. With 0.25, each epoch takes another quarter.
  subset: Replaces `data.subset`.
  split: Replaces `data.split`.
  revision: Replaces `data.revision`.
  limit: Replaces `data.limit`.
  columns: Replaces the names in `data.columns`; the two `ignore` lists add up.
