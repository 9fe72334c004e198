# Prompts of the Aya data set, answered with reasoning by Qwen3-32B, from Hugging Face's SmolTalk2.
# The choices stand inside `path`, so that data.path=FILE replaces all of them.
path:
  - path: HuggingFaceTB/smoltalk2
    subset: SFT
    split: aya_dataset_Qwen3_32B_think
    limit: 3930
