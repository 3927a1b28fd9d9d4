from fidfleet.cli.main import main

main()
