from foresight_train.cli import main

main()
