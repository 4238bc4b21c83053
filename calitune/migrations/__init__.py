"""All that calitune knows of earlier releases: how what users kept from them becomes today's.

Other code reads only today's formats. Prepared data, features and trained models have no
migration, because `dvc repro` makes them again.
"""
