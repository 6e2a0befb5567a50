from nvmebench.cli.main import main

main()
