"""The least that a Hydra program can do."""

import hydra


@hydra.main(config_path=None, version_base="1.3")
def main(config):
    pass


main()
