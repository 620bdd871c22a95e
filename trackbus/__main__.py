from trackbus.cli.app import main

main()
