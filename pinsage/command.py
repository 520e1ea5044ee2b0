"""The `pinsage` command, which runs any of the scripts from any directory."""

import importlib
import sys

# command: (module, description)
COMMANDS = {
    "process-movielens": ("process_movielens1m", "preprocess MovieLens"),
    "process-interactions": ("process_interactions", "preprocess any interaction log"),
    "train": ("train", "train on a dataset directory"),
    "evaluate": ("evaluation", "evaluate a run, or any item embeddings"),
    "baselines": ("baselines", "compare a run with the baselines"),
    "recommend": ("recommend", "recommend for users, items or histories"),
    "report": ("report", "plot a run, or compare several"),
    "embed": ("inference", "embed every item into a file, layer by layer"),
    "index": ("approximate", "build a run's approximate search index"),
    "metapath2vec": ("companions.metapath2vec", "embed the nodes of a heterogeneous graph"),
    "gcn": ("companions.gcn", "classify nodes with a GCN or GraphSAGE"),
}


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print("usage: pinsage COMMAND [--help] ...\n")
        for name, (_, description) in COMMANDS.items():
            print(f"  {name:22}{description}")
        return
    if command not in COMMANDS:
        sys.exit(f"error: unknown command {command!r}; expected one of {', '.join(COMMANDS)}")
    module_name, _ = COMMANDS[command]
    sys.argv[:] = [f"pinsage {command}", *arguments]
    importlib.import_module(module_name).main()


if __name__ == "__main__":
    main()
