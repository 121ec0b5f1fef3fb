"""What a converted model needs in order to run and to load. Nothing here imports the compiler."""
