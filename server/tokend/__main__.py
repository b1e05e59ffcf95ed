from tokend.cli.main import main

main()
