"""The main job: arms, train, calibrate, select, test, package."""
